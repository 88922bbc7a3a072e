"""The seam between the runtime and a GPU's graphs. The tests put a simulated device behind it."""

from __future__ import annotations

import contextlib
import threading
import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch

from hotblocks import _torch
from hotblocks.garbage import collector_paused

# Dense half-precision operations of one multiprocessor in a cycle, for the data-centre cards. All others make 1,024.
_OPERATIONS_A_CYCLE = {(8, 0): 2048, (9, 0): 4096, (10, 0): 8192, (10, 3): 8192}
_CYCLES_A_SECOND = 1.7e9
# torch deals out this many streams of each priority in turn. Other code asks for priority 0 or -1.
_STREAMS_OF_A_PRIORITY, _CAPTURE_PRIORITY = 32, -2


class GraphPool(Protocol):
    """Graphs that never run at the same time, and so share their scratch memory. Dropping them all frees it."""

    operations_per_second: float  # the device's peak, in half precision

    def in_order(self) -> contextlib.AbstractContextManager[Any]:
        """Work inside this waits for the pool's earlier work, on whichever stream that ran. It gives the stream."""

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """Record `work`, which this thread has run before. The replay uses the same addresses, whatever they hold."""


class CudaGraphPool:
    """A `GraphPool` on a CUDA device."""

    def __init__(self, device: torch.device) -> None:
        card = torch.cuda.get_device_properties(device)
        per_cycle = _OPERATIONS_A_CYCLE.get((card.major, card.minor), 1024)
        self.operations_per_second = card.multi_processor_count * per_cycle * _CYCLES_A_SECOND
        self._device = device
        self._memory = torch.cuda.graph_pool_handle()
        self._last_stream = torch.cuda.current_stream(device)
        self._lane: _Lane | None = None
        # torch refuses to capture into a pool whose graphs have all been freed, so the latest one is kept.
        self._latest: torch.cuda.CUDAGraph | None = None

    @contextlib.contextmanager
    def in_order(self) -> Iterator[torch.cuda.Stream]:
        with torch.cuda.device(self._device):
            stream = torch.cuda.current_stream()
            if stream != self._last_stream:
                stream.wait_stream(self._last_stream)
                self._last_stream = stream
            if self._lane:
                self._lane.last_user = stream
            yield stream

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        if self._lane is None:
            if torch.cuda.get_allocator_backend() != "native":
                raise RuntimeError("cuBLAS's workspace is safe only under torch's own allocator, not cudaMallocAsync")
            self._lane = _Lane.take(self._device, owner=self)
            # Dropped pools stay reserved until this, and the allocator cannot reclaim them while capturing.
            torch.cuda.empty_cache()
        # torch.cuda.graph would synchronise and empty the allocator's cache for each of a model's blocks.
        caller, stream = torch.cuda.current_stream(), self._lane.stream
        graph = torch.cuda.CUDAGraph()
        stream.wait_stream(caller)
        try:
            # Collecting a dead model would destroy its graphs, which spoils a capture.
            with torch.cuda.stream(stream), collector_paused():
                self._lane.make_workspaces()
                graph.capture_begin(self._memory, capture_error_mode="thread_local")
                try:
                    work()
                finally:
                    self._end(graph)
        finally:
            caller.wait_stream(stream)
        return graph.replay

    def _end(self, graph: torch.cuda.CUDAGraph) -> None:
        """If CUDA has spoilt the capture, some releases of torch leave the allocator and the generator inside it."""
        memory, self._memory = self._memory, torch.cuda.graph_pool_handle()  # A failure may free the old one.
        try:
            graph.capture_end()
        except RuntimeError:
            _torch.abandon_capture(self._device, memory)
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "The CUDA Graph is empty")
                (empty := torch.cuda.CUDAGraph()).capture_begin(capture_error_mode="thread_local")
                empty.capture_end()  # which takes the generator out
            raise
        self._latest, self._memory = graph, memory


class _Lane:
    """A stream to capture on, and memory for cuBLAS's workspaces on that stream. It serves one pool at a time.

    torch keeps a workspace for each stream, whose address every capture holds, and frees it when any one of those
    graphs is dropped. Here it is freed into memory that is never released, and that nothing but a workspace gets.
    """

    _all: dict[torch.device, list[_Lane]] = defaultdict(list)  # noqa: RUF012
    _lock = threading.Lock()

    def __init__(self, stream: torch.cuda.Stream) -> None:
        self.stream, self._memory = stream, torch.cuda.MemPool()
        self.last_user = stream  # the stream on which a graph that holds those workspaces was last replayed
        self._owner: Callable[[], object] = lambda: None

    @classmethod
    def take(cls, device: torch.device, owner: object) -> _Lane:
        with cls._lock:
            lanes = cls._all[device]
            if lane := next((lane for lane in lanes if lane._owner() is None), None):
                torch.cuda.current_stream().wait_stream(
                    lane.last_user
                )  # Its last owner's replays may still be running.
            else:
                streams = (torch.cuda.Stream(device, _CAPTURE_PRIORITY) for _ in range(_STREAMS_OF_A_PRIORITY))
                stream = next((new for new in streams if all(new != old.stream for old in lanes)), None)
                if stream is None:
                    raise RuntimeError(f"graphs are kept for {len(lanes)} models or sizes already")
                lanes.append(lane := cls(stream))
            lane._owner, lane.last_user = weakref.ref(owner), torch.cuda.current_stream()
            return lane

    def make_workspaces(self) -> None:
        """On its stream. A product with a bias goes to cuBLASLt, which may have its own."""
        matrix = torch.empty(16, 16, dtype=torch.float16, device=self.stream.device)
        result = torch.empty_like(matrix)
        with torch.cuda.use_mem_pool(self._memory):
            torch.mm(matrix, matrix, out=result)
            torch.addmm(matrix[0], matrix, matrix, out=result)


# By device type.
GRAPH_POOLS: dict[str, Callable[[torch.device], GraphPool]] = {"cuda": CudaGraphPool}
