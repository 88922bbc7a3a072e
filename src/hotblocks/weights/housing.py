"""Moves a model's weights to where its plan wants them: on the device, or off it."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from hotblocks.errors import HotblocksError
from hotblocks.weights.streamed import StreamedTensor, replace
from hotblocks.weights.units import find_groups


def move_out(model: nn.Module, device: torch.device) -> None:
    """Make each weight that can stream a StreamedTensor. Plain ones are written out, and a failure changes nothing."""
    moving = _moving(model)

    def streamed(weight: Tensor) -> Tensor | None:
        if id(weight) in moving and weight.is_meta:
            raise HotblocksError(
                f"{type(model).__name__} has weights on the meta device, with no values. Load them first."
            )
        is_due = id(weight) in moving and not (isinstance(weight, StreamedTensor) and weight.is_whole())
        return StreamedTensor.holding(weight, device) if is_due else None

    replace(model, streamed)


def move_in(model: nn.Module, *, only_fixed: bool = False) -> None:
    """Make each weight a plain one, or each that cannot stream."""
    moving = _moving(model) if only_fixed else set()

    def plain(weight: Tensor) -> Tensor | None:
        return weight.read() if isinstance(weight, StreamedTensor) and id(weight) not in moving else None

    replace(model, plain)


def has_streamed_weights(model: nn.Module) -> bool:
    return any(isinstance(weight, StreamedTensor) for weight in (*model.parameters(), *model.buffers()))


def _moving(model: nn.Module) -> set[int]:
    return {id(weight) for group in find_groups(model) for weight in group.weights}
