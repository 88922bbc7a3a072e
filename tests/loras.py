"""Seeded LoRAs for the tiny pipelines, in diffusers' key names."""

import re

import torch
from torch import nn

ATTENTION = r"\.to_[qkv]$"


def denoiser_name(pipe):
    return "transformer" if hasattr(pipe, "transformer") else "unet"


def make_lora(pipe, layers=ATTENTION, rank=4, seed=0):
    """For the denoiser's linear layers and convolutions whose paths match `layers`."""
    name, generator, state = denoiser_name(pipe), torch.Generator().manual_seed(seed), {}
    for path, layer in getattr(pipe, name).named_modules():
        path = path.removesuffix(".base_layer")
        if isinstance(layer, nn.Linear | nn.Conv2d) and re.search(layers, path) and "lora_" not in path:
            outputs, inputs, *kernel = layer.weight.shape
            down = torch.randn(rank, inputs, *kernel, generator=generator)
            state[f"{name}.{path}.lora_A.weight"] = down / down[0].numel() ** 0.5
            up = torch.randn(outputs, rank, *[1] * len(kernel), generator=generator)
            state[f"{name}.{path}.lora_B.weight"] = up / rank**0.5
    assert state
    return state


def scaled(name, scale):
    """A call's keywords for a LoRA scale."""
    keyword = {"flux": "joint_attention_kwargs", "sd": "cross_attention_kwargs", "sdxl": "cross_attention_kwargs"}
    return {keyword.get(name, "attention_kwargs"): {"scale": scale}}
