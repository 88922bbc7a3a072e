"""Brings a unit's weights into the arena, in the background and in order."""

from __future__ import annotations

import contextlib
import itertools
import mmap
import time
from collections import deque
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from hotblocks.memory.background import SerialQueue, share_out
from hotblocks.memory.capacity import host_can_spare
from hotblocks.memory.sources import MemorySource, Source
from hotblocks.memory.streams import STREAMS, Mark, has_own_memory
from hotblocks.memory.units import StreamedUnit

_BYTES_A_READ = 2**24
_MOST_READERS = 4


class Prefetcher:
    """Fetches units for a CPU: threads read from the files straight into the arena."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._worker = SerialQueue()
        self._waited = 0.0

    def serve(self, units: Collection[StreamedUnit]) -> None:
        """Names all the units that will be asked for from now on."""

    def finish(self) -> None:
        """Return once no transfer holds on to its target."""
        self._worker.finish()

    def allocate(self, count: int) -> Tensor:
        if not hasattr(mmap, "MADV_HUGEPAGE"):
            return torch.empty(count, dtype=torch.uint8, device=self.device)
        pages = mmap.mmap(-1, count, flags=mmap.MAP_PRIVATE)
        with contextlib.suppress(OSError):  # a kernel without them
            pages.madvise(mmap.MADV_HUGEPAGE)  # Both the reading and the multiplying then miss the TLB less.
        return torch.frombuffer(pages, dtype=torch.uint8)

    def begin(self) -> None:
        """Notes that a unit is about to run."""

    def start(self, unit: StreamedUnit, sources: Sequence[Source], target: Tensor) -> Future[Mark]:
        """Starts a transfer. The caller must have run, or queued, all work that reads what `target` holds now."""
        return self._worker.submit(partial(_read, unit, sources, target))

    def wait(self, transfer: Future[Mark]) -> None:
        """Makes the caller's later work see the transfer's result."""
        started = time.perf_counter()
        transfer.result()
        self._waited += time.perf_counter() - started

    def seconds_waited(self) -> float:
        return self._waited


@dataclass
class _Pinned:
    """A host buffer, the sources that it was filled from, and the latest copy out of it."""

    buffer: Tensor
    sources: Sequence[Source] = ()
    last_copy: Mark | None = None


class DevicePrefetcher(Prefetcher):
    """Fetches units for a GPU. Each is pinned at its first transfer, until host memory runs short."""

    def __init__(self, device: torch.device, note: Callable[[str], None]) -> None:
        super().__init__(device)
        self._streams, self._note = STREAMS[device.type](device), note
        self._unit_count, self._largest_unit, self._cannot_pin = 0, 0, False
        self._pinned: dict[StreamedUnit, _Pinned] = {}
        self._stages: list[_Pinned] = []
        self._turns = itertools.count()
        self._stalls: deque[tuple[Mark, Mark]] = deque()

    def serve(self, units: Collection[StreamedUnit]) -> None:
        self._pinned = {unit: self._pinned[unit] for unit in units if unit in self._pinned}
        self._unit_count, self._largest_unit, self._stages = len(units), max(unit.size for unit in units), []

    def allocate(self, count: int) -> Tensor:
        return self._streams.allocate(count)

    def begin(self) -> None:
        self._streams.mark_compute()  # which puts this caller's stream after the last one's

    def start(self, unit: StreamedUnit, sources: Sequence[Source], target: Tensor) -> Future[Mark]:
        return self._worker.submit(partial(self._transfer, unit, sources, target, self._streams.mark_compute()))

    def wait(self, transfer: Future[Mark]) -> None:
        before = self._streams.mark_compute()
        self._streams.compute_waits(transfer.result())
        self._stalls.append((before, self._streams.mark_compute()))
        self.seconds_waited()

    def seconds_waited(self) -> float:
        while self._stalls and (seconds := self._streams.seconds_between(*self._stalls[0])) is not None:
            self._stalls.popleft()
            self._waited += seconds
        return self._waited

    def _transfer(self, unit: StreamedUnit, sources: Sequence[Source], target: Tensor, target_is_free: Mark) -> Mark:
        pinned = self._pinned.get(unit)
        if pinned is None:
            self._take_stages()  # first, or the units would use up all that the host will pin
        if pinned is None or pinned.sources != sources:
            pinned = self._pin(unit, sources) or self._stage(unit, sources)
            if len(self._pinned) == self._unit_count:
                self._stages = []
        self._streams.copies_wait(target_is_free)
        pinned.last_copy = self._streams.copy(target, pinned.buffer[: unit.size])
        return pinned.last_copy

    def _pin(self, unit: StreamedUnit, sources: Sequence[Source]) -> _Pinned | None:
        # Never into its old buffer: a copy of the model may share the sources that live there.
        self._pinned.pop(unit, None)
        if self._cannot_pin:
            return None
        in_memory = all(isinstance(source, MemorySource) for source in sources)
        if not host_can_spare(0 if in_memory else unit.size):
            self._note("Host memory is short, so some weights stream from their files at each call.")
            return None
        try:
            pinned = _Pinned(self._streams.pin(unit.size), sources)
        except (MemoryError, OSError) as error:
            self._cannot_pin = True
            self._note(f"Some weights could not be pinned, so they take an extra copy at each call ({error}).")
            return None
        _read(unit, sources, pinned.buffer)
        for source, part in unit.parts(pinned.buffer, sources):
            if isinstance(source, MemorySource):
                source.values = part  # so that the host holds it once
        self._pinned[unit] = pinned
        return pinned

    def _stage(self, unit: StreamedUnit, sources: Sequence[Source]) -> _Pinned:
        """Reads a unit into one of two buffers, which take turns: one is filled while the other is copied from."""
        self._take_stages()
        stage = self._stages[next(self._turns) % len(self._stages)]
        if stage.last_copy is not None:
            self._streams.host_waits(stage.last_copy)
        _read(unit, sources, stage.buffer)
        return stage

    def _take_stages(self) -> None:
        self._stages = self._stages or [_Pinned(self._new_stage()) for _ in range(2)]

    def _new_stage(self) -> Tensor:
        try:
            return self._streams.pin(self._largest_unit)
        except (MemoryError, OSError) as error:
            self._note(
                f"Weights stream through pageable memory, which is slower, as too little can be pinned ({error})."
            )
            return torch.empty(self._largest_unit, dtype=torch.uint8, device="cpu")


def open_prefetcher(device: torch.device, note: Callable[[str], None]) -> Prefetcher:
    return DevicePrefetcher(device, note) if has_own_memory(device) else Prefetcher(device)


def _read(unit: StreamedUnit, sources: Sequence[Source], buffer: Tensor) -> None:
    """Reads a unit on several threads. A lone reader would hold up one computing thread, and so all of them."""
    reads = [
        partial(source.read_into, part[start : start + length], start)
        for source, part in unit.parts(buffer, sources)
        for length in [_BYTES_A_READ // part.itemsize]
        for start in range(0, len(part), length)
    ]
    share_out(reads, min(_MOST_READERS, torch.get_num_threads(), 1 + unit.size // _BYTES_A_READ))
