"""The output that errors are measured against: the same weights and inputs, computed at a higher precision."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from hotblocks.bench.step import Step, as_vector, flatten
from hotblocks.bench.training import loss_and_gradients, loss_of, target_for


def reference_output(model: torch.nn.Module, step: Step, dtype: torch.dtype) -> torch.Tensor:
    """Run the step eager in `dtype`. This changes the model, which is of no further use."""

    widen = partial(_widen, dtype=dtype)
    narrow: dict[torch.Tensor, torch.Tensor] = {}

    def widen_block(block: torch.nn.Module, _: Any) -> None:
        for parameter in block.parameters():
            narrow[parameter], parameter.data = parameter.data, widen(parameter.data)

    def narrow_block(block: torch.nn.Module, *_: Any) -> None:
        for parameter in block.parameters():
            parameter.data = narrow.pop(parameter)

    # Repeated blocks are wide only while they run: Qwen-Image whole, in float32, fits on no 80 GB card.
    repeated = getattr(model, "_repeated_blocks", ())
    blocks = [module for module in model.modules() if type(module).__name__ in repeated]
    for block in blocks:
        block.register_forward_pre_hook(widen_block)
        block.register_forward_hook(narrow_block)
    in_blocks = {parameter for block in blocks for parameter in block.parameters()}
    for tensor in {*model.parameters(), *model.buffers()} - in_blocks:
        tensor.data = widen(tensor.data)
    with _without_tf32():
        return flatten(step.map(widen).run(model))


def reference_gradients(model: torch.nn.Module, step: Step, dtype: torch.dtype, ranks: int) -> dict[str, torch.Tensor]:
    """Rank 0's loss and the ranks' mean gradients, in one process and with no DDP."""
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data = _widen(tensor.data, dtype)
    step = step.map(partial(_widen, dtype=dtype))
    with _without_tf32():
        prediction = as_vector(model(*step.args, **step.kwargs))
        losses = torch.stack([loss_of(prediction, target_for(prediction, rank)) for rank in range(ranks)])
        losses.mean().backward()
    return loss_and_gradients(losses[0], model)


def _widen(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, dtype)) if tensor.is_floating_point() else tensor


def _without_tf32() -> Any:
    """Turn off cuDNN's default of rounding float32 convolutions to ten bits."""
    return torch.backends.cudnn.flags(enabled=True, allow_tf32=False)
