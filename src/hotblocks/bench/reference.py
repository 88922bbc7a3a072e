"""The output that errors are measured against: the same weights and inputs, computed at a higher precision."""

from __future__ import annotations

from typing import Any

import torch

from hotblocks.bench.step import Step, flatten


def reference_output(model: torch.nn.Module, step: Step, dtype: torch.dtype) -> torch.Tensor:
    """Run the step eager in `dtype`. The model is changed, and of no further use."""

    def widen(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(torch.promote_types(tensor.dtype, dtype)) if tensor.is_floating_point() else tensor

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
    # cuDNN's default rounds float32 convolutions to ten bits.
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        return flatten(step.map(widen).run(model))
