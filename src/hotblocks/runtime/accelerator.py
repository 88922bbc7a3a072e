"""The seam between the runtime and a GPU. The tests put a simulated device behind it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Protocol

import torch


class GraphPool(Protocol):
    """Graphs that never run at the same time, and so share their scratch memory. Dropping them all frees it."""

    def in_order(self) -> contextlib.AbstractContextManager[None]:
        """Work inside this waits for the pool's earlier work, on whichever stream that ran."""

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """Record `work`, which must be safe to repeat. The replay uses the same addresses, whatever they then hold."""


class CudaGraphPool:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._memory = torch.cuda.graph_pool_handle()
        self._last_stream = torch.cuda.current_stream(device)
        self._rehearsed = False
        # torch refuses to capture into a pool whose graphs have all been freed, so the latest one is kept.
        self._latest: torch.cuda.CUDAGraph | None = None

    @contextlib.contextmanager
    def in_order(self) -> Iterator[None]:
        with torch.cuda.device(self._device):
            stream = torch.cuda.current_stream()
            if stream != self._last_stream:
                stream.wait_stream(self._last_stream)
                self._last_stream = stream
            yield

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        # torch.cuda.graph would synchronise and empty the allocator's cache for each of a model's blocks.
        caller, stream = torch.cuda.current_stream(), _capture_stream(self._device)
        graph = torch.cuda.CUDAGraph()
        stream.wait_stream(caller)
        try:
            with torch.cuda.stream(stream):
                if not self._rehearsed:
                    work()  # cuBLAS allocates a workspace for each stream at first use, and it must outlive the pool
                    self._rehearsed = True
                    # Dropped pools stay reserved until this, and the allocator cannot reclaim them while capturing.
                    torch.cuda.empty_cache()
                graph.capture_begin(self._memory, capture_error_mode="thread_local")
                try:
                    work()
                finally:
                    graph.capture_end()
        finally:
            caller.wait_stream(stream)
        self._latest = graph
        return graph.replay


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


# By device type.
GRAPH_POOLS: dict[str, Callable[[torch.device], GraphPool]] = {"cuda": CudaGraphPool}
