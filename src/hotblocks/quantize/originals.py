"""What becomes of a full-precision weight that people still hold once its layer is quantised."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from hotblocks.checksums import checksum
from hotblocks.errors import HotblocksError
from hotblocks.memory import sharing
from hotblocks.memory.streamed import StreamedTensor, become
from hotblocks.quantize.decoded import refuse_write


class Originals:
    """A forward hook that raises after a write to an original weight, which nothing can prevent through a view."""

    def __init__(self) -> None:
        self._held: list[tuple[str, sharing.Shared]] = []
        self._handle: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Originals, ()  # Nobody holds a copy's.

    def retire(self, name: str, weight: Tensor, successor: Tensor, *, is_borrowed: bool) -> None:
        """Turns the old Parameter into the quantised weight, which refuses writes, and notes memory that is held."""
        if isinstance(weight, StreamedTensor):
            weight.cell.current()
            weight.cell.refuse_write, shared = refuse_write, weight.cell.shared
        else:
            is_held = is_borrowed or sharing.holders(weight) > 1
            shared = sharing.Shared(weight, is_borrowed=is_borrowed) if is_held else None
        self._held += [(name, shared)] if shared else []
        become(weight, nn.Parameter(successor, requires_grad=False))

    def watch(self, model: nn.Module) -> None:
        self._held = [(name, shared) for name, shared in self._held if shared.is_held()]
        if self._held:
            self._handle = model.register_forward_pre_hook(self)

    def __call__(self, model: nn.Module, args: Any) -> None:
        if torch.compiler.is_compiling():
            return
        held, written = [], []
        for name, shared in self._held:
            held += [(name, shared)] if shared.is_held() else []
            if (now := checksum(shared.memory)) != shared.seen:
                shared.seen = now
                written.append(name)
        self._held = held
        if not held and self._handle is not None:
            self._handle.remove()
        if written:
            raise HotblocksError(
                f"{written[0]} was written to through a tensor or array from before it was quantised, which has no "
                "effect. Make the change before quantising, or use fuse_lora or load_state_dict."
            )
