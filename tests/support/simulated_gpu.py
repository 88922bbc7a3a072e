"""CPU stand-ins for CUDA's graph capture and streams, as unforgiving as the real ones and more so.

Capturing computes nothing. A replay works on the memory that the capture saw, and what it wrote is poisoned as soon as
nobody holds it. So a skipped input copy, a moved weight, or a write to an output that is still held shows.
"""

import contextlib
import threading
import time
import weakref

import torch
from torch.overrides import TorchFunctionMode

from hotblocks import _torch

LIVE_POOLS = weakref.WeakSet()
POISON = 0xFF  # a NaN in every floating-point format


class _Writes(TorchFunctionMode):
    def __init__(self, written):
        super().__init__()
        self.written = written

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.copy_:
            self.written.append(args[0])
        return function(*args, **(kwargs or {}))


class SimulatedPool:
    operations_per_second = 1e14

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
                if _torch.memory_holders(buffer) == 1:
                    buffer.fill_(float("nan") if buffer.is_floating_point() else 1)
            self.written = None

    def capture(self, work):
        def replay():
            with _Writes(self.written):
                work()

        return replay


class SimulatedStreams:
    """A copy stream that is as late, or as early, as the waits that it was given allow.

    A copy poisons its target at once, and happens only when something waits for it, from whatever its source holds by
    then. One that was not told to wait for the work that reads its target overtakes that work, and leaves poison.
    So does one from a buffer that the host refilled without waiting for the copy before.
    `deaf_to` names a wait to ignore, which is the same as the runtime leaving it out.
    """

    def __init__(self, device, deaf_to=None, most_pinned=None):
        self.deaf_to, self.most_pinned = deaf_to, most_pinned
        self.pinned = []
        self.has_refused = False
        self.copies = []  # (target, source, whether it is done)
        self.clock = 0  # counts the compute stream's marks
        self.passed = 0  # the latest of them that copies wait for
        self.read_since = {}  # (start, end) of a target: the clock when computing on it could begin
        self.unwaited = []  # copies that the host has not waited for: (mark, source, what that held)
        self.host_passed = -1  # the latest copy that the host has waited for
        self.lock = threading.Lock()

    def pin(self, count):
        if self.most_pinned is not None and len(self.pinned) >= self.most_pinned:
            self.has_refused = True
            raise MemoryError("no more can be pinned")
        self.pinned.append(self.allocate(count))
        return self.pinned[-1]

    def allocate(self, count):
        return torch.full((count,), POISON, dtype=torch.uint8)

    def copy(self, target, pinned):
        assert self.has_refused or any(overlap(pinned, buffer) for buffer in self.pinned), "it would block the host"
        time.sleep(0.0005)  # so that a caller who does not wait for this thread gets ahead of it
        with self.lock:
            start, end = span(target)
            overtakes = any(a < end and start < b and at >= self.passed for (a, b), at in self.read_since.items())
            self.unwaited = [earlier for earlier in self.unwaited if earlier[0] > self.host_passed]
            refilled_too_soon = any(overlap(at, pinned) and not torch.equal(at, held) for _, at, held in self.unwaited)
            self.unwaited.append((len(self.copies), pinned, pinned.clone()))
            target.fill_(POISON)
            self.copies.append((target, target if overtakes or refilled_too_soon else pinned, False))
            return len(self.copies) - 1

    def mark_compute(self):
        with self.lock:
            self.clock += 1
            return self.clock

    def copies_wait(self, mark):
        if self.deaf_to != "copies_wait":
            self.passed = max(self.passed, mark)

    def compute_waits(self, mark):
        if self.deaf_to != "compute_waits":
            self._finish(mark)
            with self.lock:
                # The runtime marks the end of its wait, and only then starts the block.
                self.read_since[span(self.copies[mark][0])] = self.clock + 1

    def host_waits(self, mark):
        if self.deaf_to != "host_waits":
            self.host_passed = max(self.host_passed, mark)
            self._finish(mark)

    def seconds_between(self, first, last):
        return 0.001

    def _finish(self, mark):
        with self.lock:
            for index, (target, source, done) in enumerate(self.copies[: mark + 1]):
                if not done:
                    target.copy_(source)
                    self.copies[index] = (target, None, True)


def overlap(one, other):
    (start, end), (other_start, other_end) = span(one), span(other)
    return start < other_end and other_start < end


def span(buffer):
    return buffer.data_ptr(), buffer.data_ptr() + buffer.nbytes
