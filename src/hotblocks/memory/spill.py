"""A home for streamed weights that no checkpoint holds: those of a model built in memory, and those written to."""

from __future__ import annotations

import os
import tempfile
import threading
import weakref
from collections import defaultdict
from pathlib import Path

import torch
from torch import Tensor

from hotblocks.errors import HotblocksError
from hotblocks.files import cache_folder
from hotblocks.memory.capacity import host_can_spare
from hotblocks.memory.sources import FileSource, MemorySource, OpenFile, Source, bytes_of
from hotblocks.memory.streams import has_own_memory

_FIX = "Free some space there, set HOTBLOCKS_CACHE to a folder on another disk, or raise the memory budget."


class _SpillFile(OpenFile):
    """A temporary file of weights. It has no name, so it is private, and goes with its last weight or the process."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        super().__init__(f"a temporary file in {folder}", tempfile.TemporaryFile(dir=folder, buffering=0))  # noqa: SIM115
        self._end = 0
        self._gaps: dict[int, list[int]] = defaultdict(list)  # offsets by length: weights come in few sizes

    def add(self, flat: Tensor) -> FileSource:
        with self._lock:
            gaps = self._gaps[flat.nbytes]
            offset = gaps.pop() if gaps else self._end
            self._file.seek(offset)
            rest = bytes_of(flat)
            while len(rest):
                rest = rest[self._file.write(rest) :]
            self._end = max(self._end, offset + flat.nbytes)
        source = FileSource(self, offset, flat.numel(), flat.dtype)
        weakref.finalize(source, gaps.append, offset)
        return source


_FILES: weakref.WeakValueDictionary[Path, _SpillFile] = weakref.WeakValueDictionary()
_OPENING = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_FILES.clear)  # Both processes go on reading a file, so neither may write to it again.


def keep(flat: Tensor, device: torch.device) -> Source:
    """Store the values of a weight that computes on `device`: in host memory if that is apart and has room."""
    if not flat.numel() or (has_own_memory(device) and host_can_spare(flat.nbytes)):
        return MemorySource(flat.cpu())
    folder = cache_folder()  # not the system's temporary folder, which is often in memory
    try:
        with _OPENING:
            file = _FILES.get(folder) or _FILES.setdefault(folder, _SpillFile(folder))
        return file.add(flat.cpu())
    except OSError as error:
        raise HotblocksError(f"Cannot write streamed weights to {folder}: {error.strerror}. {_FIX}") from None
