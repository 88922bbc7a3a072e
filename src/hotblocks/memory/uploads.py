"""Brings resident weights to a GPU through a few small pinned buffers: one is read into while others are copied."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from hotblocks.errors import HotblocksWarning
from hotblocks.memory.background import share_out
from hotblocks.memory.sources import MemorySource, Source
from hotblocks.memory.streams import STREAMS, Mark

Note = Callable[[str], object]
Upload = Callable[[Source, Tensor], None]  # fills a flat tensor, for work that is queued afterwards

_STAGES = 3
_STAGE_BYTES = 2**24
_BYTES_A_READ = 2**22
_ALIGNMENT = 256


def warn(message: str) -> None:
    warnings.warn(message, HotblocksWarning, stacklevel=2)


@contextmanager
def uploading(note: Note) -> Iterator[Upload]:
    """Yields a function that uploads a source. On leaving, every upload has arrived, for every stream."""
    rings: dict[torch.device, _Ring] = {}

    def upload(source: Source, target: Tensor) -> None:
        if source.count:
            if target.device not in rings:
                rings[target.device] = _Ring(target.device, note)
            rings[target.device].send(source, target)

    try:
        yield upload
    finally:
        while rings:
            rings.popitem()[1].finish()


class _Ring:
    """Pinned stages that take turns. Weights lie end to end in them, so the host waits only once a stage."""

    def __init__(self, device: torch.device, note: Note) -> None:
        self._streams = STREAMS[device.type](device)
        with torch.inference_mode(False):
            try:
                memory = self._streams.pin(_STAGES * _STAGE_BYTES)
            except (MemoryError, OSError) as error:
                note(
                    f"Weights were loaded through pageable memory, which is slower, as none could be pinned ({error})."
                )
                memory = torch.empty(_STAGES * _STAGE_BYTES, dtype=torch.uint8, device="cpu")
            self._stages = memory.split(_STAGE_BYTES)
        self._last_copies: dict[int, Mark] = {}  # by stage, the latest last
        self._turn = self._used = 0

    def send(self, source: Source, target: Tensor) -> None:
        streams, itemsize, start = self._streams, source.dtype.itemsize, 0
        streams.copies_wait(streams.mark_compute())  # The allocator hands out memory that queued work still reads.
        while start < source.count:
            room = self._take((source.count - start) * itemsize)
            part, length = room.view(source.dtype), _BYTES_A_READ // itemsize
            reads = [partial(source.read_into, part[at:][:length], start + at) for at in range(0, len(part), length)]
            share_out(reads, min(len(reads), torch.get_num_threads()))
            copied = streams.copy(target[start : start + len(part)].view(torch.uint8), room)
            self._last_copies[self._turn] = copied
            streams.compute_waits(copied)
            start += len(part)

    def finish(self) -> None:
        if self._last_copies:
            self._streams.host_waits(self._last_copies.popitem()[1])

    def _take(self, count: int) -> Tensor:
        """The next `count` bytes to write to, or the rest of the current stage."""
        if self._used >= _STAGE_BYTES:
            self._turn, self._used = (self._turn + 1) % _STAGES, 0
            if self._turn in self._last_copies:
                self._streams.host_waits(self._last_copies.pop(self._turn))
        room = self._stages[self._turn][self._used : self._used + count]
        self._used += len(room) + -len(room) % _ALIGNMENT
        return room


class StagedMoves(TorchFunctionMode):
    """A mode in which `Module.to(device)` uploads through pinned buffers. `to` still decides what moves."""

    def __init__(self, device: torch.device, upload: Upload) -> None:
        super().__init__()
        self._device, self._upload = device, upload

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_move = function is Tensor.to and not kwargs and len(args) == 4 and args[2] is None
        if is_move and args[1] == self._device and _is_plain(weight := args[0]):
            moved = torch.empty_like(weight, device=self._device)
            if moved.stride() == weight.stride():  # so it has no gaps
                values, target = (each.detach().as_strided((each.numel(),), (1,)) for each in (weight, moved))
                self._upload(MemorySource(values), target)
                return moved
        return function(*args, **(kwargs or {}))


def _is_plain(weight: Tensor) -> bool:
    if type(weight) not in (Tensor, nn.Parameter) or not weight.is_cpu or weight.layout != torch.strided:
        return False
    return not (weight.is_quantized or weight.is_nested or (weight.requires_grad and torch.is_grad_enabled()))
