"""A source holds the values of one weight, flat, off the device. Its values never change."""

from __future__ import annotations

import os
import threading
import weakref
from dataclasses import dataclass
from typing import IO, Protocol

import torch
from torch import Tensor

from hotblocks.errors import HotblocksError

# Conversion goes this many elements at a time, so it needs no second copy of a weight.
_CHUNK = 2**21


class Source(Protocol):
    """The values of one weight, flat and off the device."""

    @property
    def count(self) -> int: ...

    @property
    def dtype(self) -> torch.dtype: ...

    def read_into(self, target: Tensor, start: int = 0) -> None:
        """Fill a flat CPU tensor of this dtype with the elements from `start` on."""


def bytes_of(flat: Tensor) -> memoryview:
    return flat.view(torch.uint8).numpy().data


class OpenFile:
    """A file that is read and never mapped: mapped pages count as memory, and truncation would kill the process."""

    def __init__(self, name: str, file: IO[bytes]) -> None:
        self.name = name
        self._file = file
        self._lock = threading.Lock()
        weakref.finalize(self, file.close)

    def read_into(self, target: memoryview, offset: int) -> None:
        try:
            while len(target) and (count := self._read_some(target, offset)):
                target, offset = target[count:], offset + count
            self.check()
        except OSError as error:
            raise HotblocksError(f"Cannot read weights from {self.name}: {error.strerror}. Check the disk.") from None
        if len(target):
            raise HotblocksError(f"{self.name} ends before its weights do. Copy or download it again.")

    def check(self) -> None:
        """Raise if what was read cannot be trusted."""

    def _read_some(self, target: memoryview, offset: int) -> int:
        if hasattr(os, "preadv"):  # Threads and forked processes share the file's position, and this does not use it.
            return os.preadv(self._file.fileno(), [target], offset)
        with self._lock:
            self._file.seek(offset)
            return self._file.readinto(target)  # type: ignore[attr-defined]


class WeightFile(OpenFile):
    """A checkpoint's file. It stays open, so deleting it, or renaming another over it, does not affect the model."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        super().__init__(os.fspath(path), open(path, "rb", buffering=0))  # noqa: SIM115
        self._stamp = self._current_stamp()

    def check(self) -> None:
        if self._current_stamp() != self._stamp:
            raise HotblocksError(
                f"{self.name} has changed since the model was loaded, and its weights are streamed from there. "
                "Load the model again."
            )

    def _current_stamp(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns


@dataclass(frozen=True, eq=False)
class FileSource:
    """A weight's values in a file."""

    file: OpenFile
    offset: int
    count: int
    dtype: torch.dtype

    def read_into(self, target: Tensor, start: int = 0) -> None:
        if target.numel():
            self.file.read_into(bytes_of(target), self.offset + start * self.dtype.itemsize)


@dataclass(eq=False)
class MemorySource:
    """A weight's values in host memory."""

    values: Tensor  # may be exchanged for an equal tensor, as when it is pinned

    @property
    def count(self) -> int:
        return self.values.numel()

    @property
    def dtype(self) -> torch.dtype:
        return self.values.dtype

    def read_into(self, target: Tensor, start: int = 0) -> None:
        target.copy_(self.values[start : start + target.numel()])


@dataclass(frozen=True, eq=False)
class Converted:
    """Another source's values, cast to `dtype` as they are read."""

    original: Source
    dtype: torch.dtype

    @property
    def count(self) -> int:
        return self.original.count

    def read_into(self, target: Tensor, start: int = 0) -> None:
        scratch = torch.empty(min(target.numel(), _CHUNK), dtype=self.original.dtype, device="cpu")
        for at in range(0, target.numel(), _CHUNK):
            chunk = target[at : at + _CHUNK]
            self.original.read_into(scratch[: len(chunk)], start + at)
            chunk.copy_(scratch[: len(chunk)])


def converted(source: Source, dtype: torch.dtype) -> Source:
    # SDXL takes its VAE to float32 and back for each image, which must not add two conversions each time.
    if isinstance(source, Converted) and source.dtype.is_floating_point:
        narrow = source.original.dtype
        if narrow in (torch.float16, torch.bfloat16, torch.float32) and source.dtype.itemsize > narrow.itemsize:
            source = source.original
    return source if source.dtype == dtype else Converted(source, dtype)


def read(source: Source) -> Tensor:
    values = torch.empty(source.count, dtype=source.dtype, device="cpu")
    source.read_into(values)
    return values
