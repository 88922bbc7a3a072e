"""Lays convolution weights out as cuDNN reads them. Otherwise a graph rearranges each one at every call."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import nn

from hotblocks import _torch
from hotblocks.compiler.snapshot.provenance import is_library, package_of


def install(model: nn.Module) -> list[nn.Module]:
    """Converts a GPU model's convolution weights, and returns the layers that changed.

    A model with foreign code is left alone, since that code may `view` a convolution's result.
    """
    if not all(is_library(package_of(type(layer))) for layer in model.modules()):
        return []
    # A LoRA's factors are copied for the graph anyway, and are saved as they are.
    own = (layer for path, layer in model.named_modules() if "lora_" not in path and not layer.training)
    layers = [layer for layer in own if isinstance(layer, nn.Conv2d) and _is_free(layer)]
    changed = [each for each in layers if each.weight.is_cuda and each.weight.is_contiguous()]
    _lay_out(changed, torch.channels_last)
    return list(changed)


def uninstall(layers: Iterable[nn.Module]) -> None:
    _lay_out(filter(_is_free, layers), torch.contiguous_format)


def _is_free(layer: nn.Module) -> bool:
    """Whether its weight is plain, and no training or other tensor relies on its memory."""
    weight = _torch.tensor_tables(layer)[0].get("weight")
    if type(weight) is not nn.Parameter or weight.grad is not None:
        return False
    return not weight.is_inference() and _torch.memory_holders(weight) == 1


def _lay_out(layers: Iterable[nn.Module], layout: torch.memory_format) -> None:
    with torch.inference_mode(False):
        for layer in layers:
            weight = layer.get_parameter("weight")
            weight.data = weight.data.contiguous(memory_format=layout)
