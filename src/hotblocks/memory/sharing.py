"""Memory of a weight that other code can write to unseen: through a view, a numpy array or a storage."""

from __future__ import annotations

import sys
import warnings
import weakref
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor

from hotblocks import _torch
from hotblocks.checksums import SEALS, byte_range, checksum
from hotblocks.errors import HotblocksWarning


def holders(tensor: Tensor) -> int:
    """How many things can reach its memory, itself among them."""
    return _torch.memory_holders(tensor) + _storage_references(tensor) - _IDLE_REFERENCES


def _storage_references(tensor: Tensor) -> int:
    return sys.getrefcount(tensor.untyped_storage())


_IDLE_REFERENCES = _storage_references(torch.empty(1, device="cpu"))


def private_file_mappings() -> list[range]:
    """The addresses at which this process has files that a write does not reach, where the system tells."""
    try:
        rows = [line.split() for line in Path("/proc/self/maps").read_bytes().splitlines()]
    except OSError:
        return []
    return [range(*(int(end, 16) for end in row[0].split(b"-"))) for row in rows if row[1] == b"rw-p" and int(row[4])]


def borrowers(weights: Iterable[Tensor]) -> set[int]:
    """The ids of weights on memory that is neither torch's nor a file's. Nothing tells when its owner lets go."""
    plain = (each for each in weights if type(each) in (Tensor, torch.nn.Parameter) and each.layout == torch.strided)
    fixed = [each for each in plain if each.is_cpu and each.numel() and not each.untyped_storage().resizable()]
    if not fixed or not (mappings := private_file_mappings()):  # Without those, every checkpoint would seem so.
        return set()
    unmapped = (each for each in fixed if not any(_torch.address(each) in mapping for mapping in mappings))
    found = {id(each) for each in unmapped if not SEALS.stamp(each)}  # which takes those of `torch.load`
    if found:
        warnings.warn(
            "Some weights are on memory that other code can write to, as after torch.from_numpy or disable_mmap. It "
            "is kept, and read at each call. To free it, set weight.data = weight.data.clone() for each beforehand.",
            HotblocksWarning,
            stacklevel=1,
        )
    return found


class Shared:
    """A weight's memory that other code holds too, with its last checksum. Keeping it costs nothing meanwhile."""

    def __init__(self, memory: Tensor, *, is_known: bool = True, is_borrowed: bool = False) -> None:
        """Unless `is_known`, the memory counts as written to already, which saves reading it now."""
        self.memory, self._is_borrowed = _torch.alias(memory), is_borrowed
        self._start, self._end = byte_range(memory)
        self.seen = checksum(memory) if is_known else None
        self._neighbours = _ON_STORAGE.setdefault(memory.untyped_storage(), weakref.WeakSet())
        self._neighbours.add(self)

    def is_held(self) -> bool:
        """Whether other code can still reach the memory. Weights side by side in one storage do not count."""
        if self._is_borrowed or holders(self.memory) > len(self._neighbours):
            return True
        return any(other is not self and self._overlaps(other) for other in self._neighbours)

    def lend(self) -> Tensor:
        return _torch.alias(self.memory)

    def _overlaps(self, other: Shared) -> bool:
        return other._start < self._end and self._start < other._end


_ON_STORAGE: weakref.WeakKeyDictionary[torch.UntypedStorage, weakref.WeakSet[Shared]] = weakref.WeakKeyDictionary()


class Lent(Shared):
    """A copy of a weight that was read for other code, and lent as a storage whose end can be noticed."""

    def __init__(self, memory: Tensor) -> None:
        super().__init__(memory)
        self._storage: weakref.ref[torch.UntypedStorage] | None = None

    def is_held(self) -> bool:
        return self._storage is not None and self._storage() is not None

    def lend(self) -> Tensor:
        storage = self._storage() if self._storage else None
        if storage is None:
            storage = self.memory.untyped_storage()[:]
            self._storage = weakref.ref(storage)
        return self.memory.new_empty(0).set_(storage)
