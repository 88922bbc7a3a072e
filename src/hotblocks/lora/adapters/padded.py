"""A layer with room for adapters, as it is traced."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from hotblocks import _torch


class Padded(nn.Module):
    """All of a layer's adapters side by side, and zeros up to the rank. Each has its scale in its part of `scale`."""

    def __init__(self, base_layer: nn.Module, down: Tensor, up: Tensor, scale: Tensor) -> None:
        super().__init__()
        self.base_layer: Any = base_layer
        self.down, self.up, self.scale = down, up, scale
        self.training = False  # `eval` would also set the base layer's mode, which is the model's

    def __getattr__(self, name: str) -> Any:
        """Passes other attributes on to the base layer, since blocks read their layers' `weight` and sizes."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("base_layer"), name)

    def forward(self, x: Tensor) -> Tensor:
        base = self.base_layer
        result = base(x)
        if self.down.ndim == 2:
            low = functional.linear(x.to(self.down.dtype), self.down)
            change = functional.linear((low * self.scale).to(low.dtype), self.up)
        else:
            low = _torch.convolve_with(base, x.to(self.down.dtype), self.down)
            change = functional.conv2d((low * self.scale[:, None, None]).to(low.dtype), self.up)
        return (result + change).to(result.dtype)


def empty_factors(layer: Any, rank: int, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    outputs, inputs, *kernel = layer.weight.shape
    with torch.inference_mode(False):
        return (
            torch.zeros(rank, inputs, *kernel, dtype=dtype, device=device),
            torch.zeros(outputs, rank, *[1] * len(kernel), dtype=dtype, device=device),
            torch.zeros(rank, dtype=torch.promote_types(dtype, torch.float32), device=device),
        )
