"""Casts a model's weights as loading it in that dtype would."""

from __future__ import annotations

import torch


def weights_to_cast(model: torch.nn.Module, dtype: torch.dtype | None) -> list[torch.Tensor]:
    """The weights that loading in `dtype` casts. Unlike `model.to`, loading spares layers that need float32."""
    if dtype is None:
        return []
    # Text encoders' rotary frequencies are computed, not loaded, and rounding them shifts every position.
    spared = {"inv_freq", *(getattr(model, "_keep_in_fp32_modules", None) or ())} if dtype.itemsize < 4 else set()
    named = (*model.named_parameters(), *model.named_buffers())
    return [tensor for name, tensor in named if tensor.is_floating_point() and spared.isdisjoint(name.split("."))]


def cast(model: torch.nn.Module, dtype: torch.dtype | None) -> None:
    for tensor in weights_to_cast(model, dtype):
        tensor.data = tensor.data.to(dtype)
