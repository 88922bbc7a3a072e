"""Seeded LoRAs for the tiny pipelines, and the pictures that they should give."""

import copy
import functools
import re

import diffusers
import numpy as np
import torch
from tiny_pipelines import build, call_kwargs, pixels
from torch import nn

from hotblocks.lora import files as lora_files

ATTENTION = r"\.to_[qkv]$"
UP_DOWN = {"down": "lora_down.weight", "up": "lora_up.weight", "alpha": "alpha"}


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
    prefix = {"flux": "joint_", "sd3": "joint_", "sd": "cross_", "sdxl": "cross_"}.get(name, "")
    return {f"{prefix}attention_kwargs": {"scale": scale}}


@functools.cache
def built(name):
    return _sd3() if name == "sd3" else build(name)


def _sd3():
    """Its T5 is a third text encoder, to which it does not give a call's scale."""
    flux, sdxl = copy.deepcopy(built("flux")), built("sdxl")
    sizes = {"num_layers": 2, "attention_head_dim": 16, "num_attention_heads": 2, "caption_projection_dim": 32}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        transformer = diffusers.SD3Transformer2DModel(
            in_channels=4, out_channels=4, joint_attention_dim=32, pooled_projection_dim=64, **sizes
        )
    pipe = diffusers.StableDiffusion3Pipeline(
        transformer=transformer.eval(),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=flux.vae,
        **{name: copy.deepcopy(sdxl.text_encoder_2) for name in ("text_encoder", "text_encoder_2")},
        **dict.fromkeys(["tokenizer", "tokenizer_2"], sdxl.tokenizer),
        text_encoder_3=flux.text_encoder_2,
        tokenizer_3=flux.tokenizer_2,
    )
    pipe.set_progress_bar_config(disable=True)
    return pipe


def fresh(name):
    pipe = copy.deepcopy(built(name))
    lora_files.install(pipe)
    return pipe


def picture(name, pipe, **keywords):
    small = {"height": 64, "width": 64} if name == "qwen_edit" else {}
    return pixels(pipe(**call_kwargs("flux" if name == "sd3" else name, **small, **keywords)))


@functools.cache
def base_picture(name):
    return picture(name, built(name))


def factors(name, pattern, seed=0, ranks=(4, 2, 6)):
    """(down, up, alpha) for each layer whose name matches, with mixed ranks and alphas."""
    generator, found = torch.Generator().manual_seed(seed), {}
    for component, model in built(name).components.items():
        for path, layer in model.named_modules(prefix=component) if isinstance(model, nn.Module) else ():
            if isinstance(layer, nn.Linear | nn.Conv2d) and re.match(pattern, path):
                rank, (rows, *rest) = ranks[len(found) % len(ranks)], layer.weight.shape
                down = torch.randn(rank, *rest, generator=generator) * 0.2
                up = torch.randn(rows, rank, *[1] * (len(rest) - 1), generator=generator) * 0.2
                found[path] = down, up, (3.0, 5.0)[len(found) % 2]
    assert found
    return found


def spell(lora, rename=lambda path: path, down="lora_A.weight", up="lora_B.weight", alpha=None):
    state = {}
    for path, (a, b, own_alpha) in lora.items():
        state[f"{rename(path)}.{down}"] = a
        state[f"{rename(path)}.{up}"] = b if alpha else b * own_alpha / len(a)
        if alpha:
            state[f"{rename(path)}.{alpha}"] = torch.tensor(own_alpha)
    return state


def assert_applied(name, pipe, *scaled, **keywords):
    """Compares with a twin that has scale * alpha / rank * B @ A added to its weights."""
    twin = copy.deepcopy(built(name))
    for lora, scale in scaled:
        for path, (down, up, alpha) in lora.items():
            component, _, layer = path.partition(".")
            weight = getattr(twin, component).get_submodule(layer).weight
            weight.data += scale * alpha / len(down) * (up.flatten(1) @ down.flatten(1)).view_as(weight)
    expected = picture(name, twin)
    assert np.abs(expected - base_picture(name)).max() > 2e-3
    np.testing.assert_allclose(picture(name, pipe, **keywords), expected, atol=1e-4)


def bare(path):
    return path.partition(".")[2]


def state_of(pipe):
    models = [model for model in pipe.components.values() if isinstance(model, nn.Module)]
    weights = [(key, id(weight), weight.requires_grad) for model in models for key, weight in model.named_parameters()]
    return weights, pipe.get_list_adapters(), pipe.get_active_adapters()
