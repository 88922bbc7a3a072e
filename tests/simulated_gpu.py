"""A CPU stand-in for CUDA's graph capture, as unforgiving as the real one and more so.

Capturing computes nothing. A replay works on the memory that the capture saw, and whatever it wrote is poisoned
as soon as the runtime lets go of the pool. So a kept output, a skipped input copy or a moved weight shows.
"""

import contextlib
import weakref

import torch
from torch.overrides import TorchFunctionMode

LIVE_POOLS = weakref.WeakSet()


class _Writes(TorchFunctionMode):
    def __init__(self, written):
        super().__init__()
        self.written = written

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.copy_:
            self.written.append(args[0])
        return function(*args, **(kwargs or {}))


class SimulatedPool:
    def __init__(self, device):
        self.written = None
        LIVE_POOLS.add(self)

    @contextlib.contextmanager
    def in_order(self):
        assert self.written is None, "two threads are in one pool"
        self.written = []
        try:
            yield
        finally:
            for buffer in self.written:
                buffer.fill_(float("nan") if buffer.is_floating_point() else 1)
            self.written = None

    def capture(self, work):
        def replay():
            with _Writes(self.written):
                work()

        return replay
