"""A cell stands for a streamed weight's storage: the weight and its views share one."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from typing import NoReturn

import torch
from torch import Tensor

from hotblocks.checksums import checksum
from hotblocks.memory import sources, spill
from hotblocks.memory.sharing import Lent, Shared
from hotblocks.memory.sources import Source
from hotblocks.memory.streams import has_own_memory
from hotblocks.memory.uploads import Upload

_LOCK = threading.RLock()


class Cell:
    """Holds a streamed weight's values, as a source that each write replaces.

    While the weight shares memory with other code, that memory has the true values.
    """

    def __init__(self, source: Source, refuse_write: Callable[[], NoReturn] | None = None) -> None:
        self.source, self.refuse_write = source, refuse_write
        self.shared: Shared | None = None
        self._device = torch.device("cpu")  # where the weight computes

    @classmethod
    def sharing(cls, memory: Tensor, device: torch.device, *, is_borrowed: bool) -> Cell:
        """A cell for the values of a flat tensor that other code can go on writing to."""
        settle_all()
        cell = cls(_kept_apart(memory, device))
        cell._share(Shared(memory, is_borrowed=is_borrowed), device)
        return cell

    def current(self) -> Source:
        """The source, with all that was written to shared memory. That memory goes once nobody else holds it."""
        if self.shared is None:
            return self.source
        with _LOCK:
            if (shared := self.shared) is not None:
                is_held = shared.is_held()  # first, since a holder could write and then let go
                if (now := checksum(shared.memory)) != shared.seen:
                    self.source, shared.seen = _kept_apart(shared.memory, self._device), now
                if not is_held:
                    self.shared = None
        return self.source

    def read(self, device: torch.device) -> Tensor:
        """A flat copy."""
        shared = self.shared
        return sources.read(self.source).to(device) if shared is None else shared.memory.to(device, copy=True)

    def write(self, values: Tensor, device: torch.device) -> None:
        """Replaces the values. `values` must be flat, and held by nobody else."""
        with _LOCK:
            if (shared := self.shared) is None:
                self.source = spill.keep(values, device)
            else:
                shared.memory.copy_(values)

    def lend(self, device: torch.device) -> Tensor:
        """Flat memory with the values, a write to which is a write to the weight."""
        with _LOCK, torch.inference_mode(False):
            shared = self.shared or Lent(sources.read(self.source))
            is_new_loan = isinstance(shared, Lent) and not shared.is_held()
            memory = shared.lend()
            self._share(shared, device)
            if is_new_loan:
                weakref.finalize(memory.untyped_storage(), _take_back, weakref.ref(self)).atexit = False
            return memory

    def move_in(self, device: torch.device, upload: Upload) -> Tensor:
        """Flat memory for a plain weight to replace this one. Views that were taken earlier go on sharing it."""
        with _LOCK:
            if self.shared is not None:
                memory = self.shared.memory.to(device)
            elif has_own_memory(device):
                upload(self.source, memory := torch.empty(self.source.count, dtype=self.source.dtype, device=device))
            else:
                memory = self.read(device)
            moved = Shared(memory, is_known=False)
            self._share(moved, device)
            return moved.lend()

    def _share(self, shared: Shared, device: torch.device) -> None:
        with _LOCK:
            self.shared, self._device = shared, device
            _SHARING.add(self)


_SHARING: weakref.WeakSet[Cell] = weakref.WeakSet()


def settle_all() -> None:
    """Give back the shared memory that nobody holds any more."""
    with _LOCK:
        for cell in list(_SHARING):
            if cell.shared is None or not cell.shared.is_held():
                cell.current()
                _SHARING.discard(cell)


def _take_back(reference: weakref.ref[Cell]) -> None:
    """Ends a loan that was never written to.

    The garbage collector can run this at any point, so it neither waits nor writes a file. `current` does the rest.
    """
    if (cell := reference()) is not None and _LOCK.acquire(blocking=False):
        try:
            shared = cell.shared
            if isinstance(shared, Lent) and not shared.is_held() and checksum(shared.memory) == shared.seen:
                cell.shared = None
        finally:
            _LOCK.release()


def _kept_apart(memory: Tensor, device: torch.device) -> Source:
    return spill.keep(memory.to("cpu", copy=True), device)
