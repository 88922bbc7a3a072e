"""Normalises a block's arguments where two spellings mean the same, since each spelling would cost a graph."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from hotblocks.compiler.snapshot.code import read_code
from hotblocks.compiler.snapshot.provenance import is_library, package_of
from hotblocks.model.chain import own_forward


class ArgumentNormalizer:
    """Turns a timestep into a tensor on the device, and evens out a block's `attention_kwargs`."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        parameters = list(inspect.signature(own_forward(module)).parameters.values())
        self._positions = {parameter.name: position for position, parameter in enumerate(parameters)}
        self._timesteps = [
            parameter.name
            for parameter in parameters
            if parameter.name == "timestep" and all(kind in str(parameter.annotation) for kind in ("Tensor", "int"))
        ]
        self._extras = [p.name for p in parameters if p.name.endswith("attention_kwargs") and p.default is None]
        self._is_diffusers = package_of(type(module).forward) == "diffusers"

    def without_lora_scale(self, kwargs: dict[str, Any]) -> tuple[dict[str, Any], Any]:
        """The arguments, and any LoRA scale that was taken out of them for the caller to apply."""
        for name in self._extras:
            if type(value := kwargs.get(name)) is dict and "scale" in value and self._scales_its_adapters():
                return {**kwargs, name: {key: item for key, item in value.items() if key != "scale"}}, value["scale"]
        return kwargs, None

    def __call__(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], *, is_library_code: bool
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        # A call's LoRA scale leaves an empty dict where there was None. diffusers' own blocks take both alike.
        names = (*self._timesteps, *self._extras) if is_library_code and self._is_diffusers else self._timesteps
        if not names:
            return args, kwargs
        by_position, by_name = list(args), dict(kwargs)
        for name in names:
            table: Any = by_position if self._positions[name] < len(args) else by_name
            key: Any = self._positions[name] if table is by_position else name
            value = table[key] if table is by_position else table.get(key)
            if name in self._timesteps:
                # An int would be compiled in, and a tensor on the host would rule out CUDA graphs.
                if type(value) is int or (isinstance(value, Tensor) and value.ndim == 0):
                    table[key] = torch.as_tensor(value, device=_device_of(self._module))
            elif value is None:
                table[key] = {}
        return tuple(by_position), by_name

    def _scales_its_adapters(self) -> bool:
        """Whether the block's `forward` sets peft's scales itself, as a whole UNet's does. Its graph cannot."""
        kind = type(self._module)
        return is_library(package_of(kind.forward)) and "scale_lora_layers" in read_code(frozenset([kind])).names


def _device_of(module: nn.Module) -> torch.device:
    weight = next(module.parameters(), None)
    return torch.get_default_device() if weight is None else weight.device
