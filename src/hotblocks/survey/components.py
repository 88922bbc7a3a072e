"""The parts that a pipeline's models play."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from hotblocks import _torch
from hotblocks.errors import HotblocksError
from hotblocks.survey.regions import find_regions, is_autoencoder, why_eager
from hotblocks.survey.wrappers import unwrap


def components_of(model: Any) -> dict[str, nn.Module]:
    """A pipeline's models by name, or a module by the name of its class."""
    if isinstance(model, nn.Module):
        module = unwrap(model)
        if _torch.is_torchscript(module):
            raise HotblocksError("torch's compiler cannot read TorchScript. Use the module that it was made from.")
        return {type(module).__name__: module}
    attributes = vars(model) if hasattr(type(model), "components") else {}
    found = {name: unwrap(value) for name, value in attributes.items() if isinstance(value, nn.Module)}
    # A pipeline's scripted parts, such as a safety checker, are left as they are.
    found = {name: module for name, module in found.items() if not _torch.is_torchscript(module)}
    if not found:
        hint = " To load one by name, use hotblocks.load." if isinstance(model, str | os.PathLike) else ""
        raise HotblocksError(f"Expected a diffusers pipeline or a torch.nn.Module, not a {type(model).__name__}.{hint}")
    return found


def denoisers(components: Mapping[str, nn.Module]) -> dict[str, nn.Module]:
    """Those that run at every step. A model on its own is taken to."""
    found = {name: model for name, model in components.items() if not why_eager(model, in_pipeline=True)}
    return found or dict(components)


def main_weight(components: Mapping[str, nn.Module]) -> torch.Tensor:
    """The denoiser's largest weight, which stands for the model's device and dtype."""
    weights = (weight for model in denoisers(components).values() for weight in model.parameters())
    return max(weights, key=torch.Tensor.numel, default=torch.empty(0))


def on_device(components: Mapping[str, nn.Module], device: torch.device) -> dict[str, nn.Module]:
    """People keep a text encoder on the CPU on purpose, where it takes none of a GPU's budget."""
    return {name: model for name, model in components.items() if main_weight({name: model}).device == device}


def entrances(model: nn.Module) -> list[nn.Module]:
    """The modules that are called from outside."""
    return [region.module for region in find_regions(model)] if is_autoencoder(model) else [model]
