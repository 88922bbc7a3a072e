"""`set_adapters` with a scale for each of a UNet's blocks, on which diffusers fails at any layer outside them."""

from __future__ import annotations

from typing import Any

from torch import nn

from hotblocks import _torch

_BLOCKS = ("down_blocks", "mid_block", "up_blocks")


def set_adapters(pipe: Any, adapter_names: str | list[str], adapter_weights: Any = None) -> None:
    """Sets adapters with a scale for each block. Layers such as `conv_in`, and blocks that are not named, get 1."""
    from diffusers.loaders.unet_loader_utils import _maybe_expand_lora_scales
    from diffusers.utils import set_weights_and_activate_adapters

    names = [adapter_names] if isinstance(adapter_names, str) else adapter_names
    weights = adapter_weights if isinstance(adapter_weights, list) else [adapter_weights] * len(names)
    of_unet = [each.get("unet") if isinstance(each, dict) else each for each in weights]
    if not any(isinstance(each, dict) for each in of_unet):
        type(pipe).set_adapters(pipe, adapter_names, adapter_weights)
        return
    unet: Any = _torch.unwrap_compiled(pipe.unet)
    by_block = _maybe_expand_lora_scales(unet, [1.0 if each is None else each for each in of_unet])
    even = [each | {"unet": 1.0} if isinstance(own, dict) else each for each, own in zip(weights, of_unet, strict=True)]
    type(pipe).set_adapters(pipe, names, even)
    blocks = nn.ModuleDict({name: child for name, child in unet.named_children() if name in _BLOCKS})
    set_weights_and_activate_adapters(blocks, names, by_block)
