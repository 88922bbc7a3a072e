"""Running diffusers' key converters without reading the weights that they cut up and join."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from hotblocks.memory.sources import MemorySource, Source
from hotblocks.memory.streamed import StreamedTensor


@dataclass(frozen=True, eq=False)
class _Joined:
    """The elements of some views, end to end."""

    parts: tuple[StreamedTensor, ...]

    @property
    def count(self) -> int:
        return sum(part.numel() for part in self.parts)

    @property
    def dtype(self) -> torch.dtype:
        return self.parts[0].dtype

    def read_into(self, target: Tensor, start: int = 0) -> None:
        for part in self.parts:
            chunk, target = target.tensor_split([max(part.numel() - start, 0)])
            if len(chunk) and part.is_contiguous():
                part.cell.source.read_into(chunk, int(part.storage_offset()) + start)
            elif len(chunk):
                chunk.copy_(part.read().flatten()[start : start + len(chunk)])
            start = max(start - part.numel(), 0)


def source_of(tensor: Tensor) -> Source:
    """A source of just this tensor's elements, in order. Streaming would otherwise copy a view to a spill file."""
    if not isinstance(tensor, StreamedTensor):
        return MemorySource(tensor.detach().flatten().contiguous())
    return tensor.cell.source if tensor.is_whole() and tensor.is_contiguous() else _Joined((tensor,))


class Unread(TorchFunctionMode):
    """A mode in which copies and joins of streamed tensors stay unread. Flux's converter would read 7 GB."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        first = args[0] if args else None
        if function in (Tensor.clone, Tensor.contiguous) and isinstance(first, StreamedTensor) and not kwargs:
            return StreamedTensor.of(source_of(first), first.shape)
        if function is torch.cat and args and _along_rows(args[1:], kwargs) and _can_join(args[0]):
            shape = (sum(part.shape[0] for part in args[0]), *args[0][0].shape[1:])
            return StreamedTensor.of(_Joined(tuple(args[0])), shape)
        if function is torch.split and isinstance(args[1], tuple | list) and _along_rows(args[2:], kwargs):
            # Some converters give the sizes of the released model. A narrower one has the same proportions.
            return function(args[0], [size * args[0].shape[0] // sum(args[1]) for size in args[1]])
        return function(*args, **kwargs)


def _along_rows(rest: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    return tuple(rest) in ((), (0,)) and kwargs in ({}, {"dim": 0})


def _can_join(parts: Sequence[Tensor]) -> bool:
    are_alike = len({(part.dtype, part.shape[1:]) for part in parts}) == 1
    return are_alike and all(isinstance(part, StreamedTensor) for part in parts)
