"""The seam between moving weights and a GPU. The tests put a simulated device behind it."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import mmap
import threading
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from hotblocks.byte_sizes import format_size

Mark = Any  # a point in the work of a stream


class Streams(Protocol):
    """A device's compute stream and one copy stream. Only `host_waits` and `pin` keep the caller waiting."""

    def pin(self, count: int) -> Tensor:
        """Allocates host bytes that the device can read by itself. Raises MemoryError."""

    def allocate(self, count: int) -> Tensor:
        """Allocates device bytes that both streams will use."""

    def copy(self, target: Tensor, pinned: Tensor) -> Mark:
        """Queues a copy to the device. Pageable memory will do as its source, but keeps the caller waiting."""

    def mark_compute(self) -> Mark: ...

    def copies_wait(self, mark: Mark) -> None: ...

    def compute_waits(self, mark: Mark) -> None: ...

    def host_waits(self, mark: Mark) -> None: ...

    def seconds_between(self, first: Mark, last: Mark) -> float | None:
        """The time between two marks of the compute stream, or None until the device has passed them."""


class CudaStreams:
    """`Streams` for a CUDA device."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._copies = _copy_stream(device)
        self._last_compute = torch.cuda.current_stream(device)

    def pin(self, count: int) -> Tensor:
        # pin_memory=True rounds up to a power of two, which is half as much again for a block of Qwen or FLUX.
        pages = mmap.mmap(-1, count)
        address = ctypes.addressof(ctypes.c_char.from_buffer(pages))
        with torch.cuda.device(self._device):
            if status := int(torch.cuda.cudart().cudaHostRegister(address, count, 0)):
                _clear_cuda_error(self._device)
                raise MemoryError(f"CUDA error {status} while pinning {format_size(count)}")
        owner = memoryview(pages)  # torch holds it for as long as any view of the tensor lives
        weakref.finalize(owner, _unpin, self._copies, address, pages).atexit = False
        return torch.frombuffer(owner, dtype=torch.uint8)

    def allocate(self, count: int) -> Tensor:
        buffer = torch.empty(count, dtype=torch.uint8, device=self._device)
        buffer.record_stream(self._copies)  # so that the allocator does not hand it on while a copy is due
        return buffer

    def copy(self, target: Tensor, pinned: Tensor) -> Mark:
        with torch.cuda.device(self._device), torch.cuda.stream(self._copies):
            target.copy_(pinned, non_blocking=True)
        return self._copies.record_event()

    def mark_compute(self) -> Mark:
        stream = torch.cuda.current_stream(self._device)
        if stream != self._last_compute:  # Callers may each have a stream, and together those count as one.
            stream.wait_stream(self._last_compute)
            self._last_compute = stream
        return stream.record_event(torch.cuda.Event(enable_timing=True))

    def copies_wait(self, mark: Mark) -> None:
        self._copies.wait_event(mark)

    def compute_waits(self, mark: Mark) -> None:
        torch.cuda.current_stream(self._device).wait_event(mark)

    def host_waits(self, mark: Mark) -> None:
        mark.synchronize()

    def seconds_between(self, first: Mark, last: Mark) -> float | None:
        return first.elapsed_time(last) / 1000 if last.query() else None


@functools.cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    """The stream for copies. Its priority keeps it apart from the streams that capture graphs."""
    return torch.cuda.Stream(device, priority=-1)


def _unpin(copies: torch.cuda.Stream, address: int, pages: mmap.mmap) -> None:
    """Unpins host memory once its copies are done. `pages` is passed so that it stays mapped until then."""
    if torch.cuda.is_current_stream_capturing():  # The collector can strike then, and waiting would spoil the capture.
        threading.Thread(target=_unpin, args=(copies, address, pages)).start()
        return
    copies.synchronize()
    with torch.cuda.device(copies.device):
        torch.cuda.cudart().cudaHostUnregister(address)


def _clear_cuda_error(device: torch.device) -> None:
    """Consumes the failure that CUDA would otherwise report at this thread's next kernel launch."""
    with contextlib.suppress(RuntimeError):
        torch.ones(1, device=device)


# By device type. A CPU needs none: it computes from the memory that files are read into.
STREAMS: dict[str, Callable[[torch.device], Streams]] = {"cuda": CudaStreams}


def has_own_memory(device: torch.device) -> bool:
    return device.type in STREAMS


def can_stream(device: torch.device) -> bool:
    return device.type == "cpu" or has_own_memory(device)
