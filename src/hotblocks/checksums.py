"""Checksums of every byte of a tensor. A write through `.data` or numpy leaves no trace but the values."""

from __future__ import annotations

import hashlib
import os
import threading
import weakref

import numpy as np
import torch
from torch import Tensor

from hotblocks import _torch

# Each row of 32-bit words is multiplied by random 64-bit keys, so any change goes unseen at most once in 2**33.
_KEYS = np.frombuffer(bytearray(os.urandom(8 * 4096)), np.int64)
_ROW_BYTES = 4 * len(_KEYS)
_ROWS_AT_ONCE = 1024


def checksum(tensor: Tensor) -> bytes:
    """A checksum of a tensor's memory, which is comparable only within one process."""
    memory = _torch.unowned(tensor).as_strided([_span(tensor)], [1]).view(torch.uint8)
    whole = len(memory) - len(memory) % _ROW_BYTES
    result = hashlib.sha256(memory[whole:].cpu().numpy().data)
    if whole:
        rows = memory[:whole].view(-1, _ROW_BYTES)
        result.update((_sums_on_host(rows) if rows.is_cpu else _sums_on_device(rows)).data)
    return result.digest()


def byte_range(tensor: Tensor) -> tuple[int, int]:
    """Where its memory starts and ends."""
    start = _torch.address(tensor) + int(tensor.storage_offset()) * tensor.itemsize
    return start, start + _span(tensor) * tensor.itemsize


def _span(tensor: Tensor) -> int:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return 1 + last if tensor.numel() else 0


def _sums_on_host(rows: Tensor) -> np.ndarray:
    return np.einsum("ij,j", rows.numpy().view(np.int32), _KEYS)


def _sums_on_device(rows: Tensor) -> np.ndarray:
    keys = torch.from_numpy(_KEYS).to(rows.device)
    parts = [(part.clone().view(torch.int32) * keys).sum(1) for part in rows.split(_ROWS_AT_ONCE)]  # The clone aligns.
    return torch.cat(parts).cpu().numpy()


class Seals:
    """Remembers checksums for as long as torch can tell that nothing was written.

    A sealed storage is marked copy-on-write, and torch clears that mark before it hands out a pointer to write through.
    Pointers that it handed out earlier escape this, so a storage that anything else holds is read every time.
    """

    def __init__(self) -> None:
        self.count = 0  # A mark that is there may have been cleared and set again, unless this is as it was.
        self._known: weakref.WeakKeyDictionary[torch.UntypedStorage, tuple[tuple[int, int], bytes]]
        self._known = weakref.WeakKeyDictionary()
        self._stamps: weakref.WeakKeyDictionary[torch.UntypedStorage, object] = weakref.WeakKeyDictionary()
        self._lock = threading.Lock()

    def stamp(self, tensor: Tensor) -> object | None:
        """An object that stands for its memory as it is now. None if torch did not allocate that memory."""
        with self._lock:
            if stamp := self.current_stamp(tensor):
                return stamp
            if not _torch.is_marked_unwritten(tensor) and not self._mark(tensor):
                return None
            return self._stamps.setdefault(tensor.untyped_storage(), object())

    def current_stamp(self, tensor: Tensor) -> object | None:
        """The stamp that it was last given, unless torch has handed out a pointer to write through since."""
        return self._stamps.get(tensor.untyped_storage()) if _torch.is_marked_unwritten(tensor) else None

    def _mark(self, tensor: Tensor) -> bool:
        """What was known under an earlier mark goes first, since that mark may have been cleared."""
        storage = tensor.untyped_storage()
        self._stamps.pop(storage, None)
        self.count += self._known.pop(storage, None) is not None
        return _torch.mark_unwritten(tensor)

    def checksum(self, tensor: Tensor) -> bytes:
        storage, part = tensor.untyped_storage(), byte_range(tensor)
        with self._lock:
            known = self._known.get(storage)
            if known is not None and known[0] == part and _torch.is_marked_unwritten(tensor):
                return known[1]
            if _torch.memory_holders(tensor) > 1 or not self._mark(tensor):
                return checksum(tensor)
            self._known[storage] = known = part, checksum(tensor)
            return known[1]

    def cover(self, tensor: Tensor) -> bool:
        known = self._known.get(tensor.untyped_storage())
        return known is not None and known[0] == byte_range(tensor)


SEALS = Seals()
