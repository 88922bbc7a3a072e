"""Tiny ControlNets for the tiny pipelines."""

import diffusers
import torch


def build_controlnet(pipe, seed=0):
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        if hasattr(pipe, "unet"):
            net = diffusers.ControlNetModel.from_unet(pipe.unet, conditioning_embedding_out_channels=(8, 16))
        else:
            config = {**pipe.transformer.config, "num_layers": 2, "num_single_layers": 2}
            net = diffusers.FluxControlNetModel.from_config({k: v for k, v in config.items() if k[0] != "_"})
        # A new ControlNet's outputs are zero, and would change nothing.
        for name, weight in net.named_parameters():
            if name.startswith("controlnet"):
                weight.normal_(std=0.2)
    return net.eval()
