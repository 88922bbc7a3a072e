"""Ends this rank once another has failed or gone silent.

A collective's own timeout cannot do that: it has to outlast another rank's compiling, and ranks that share out prompts
make no collective calls. So each rank counts up in the job's key-value store, from a thread, and reads the others.
"""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
from datetime import timedelta
from typing import NoReturn

import psutil
import torch.distributed as dist

from hotblocks.errors import first_line

FAILED = 2
_BEAT = 0.25
_LEFT = -(2**62)  # added to its count by a rank that ends well
# A fault that all ranks share is reported by each one's own code, so that gets a moment first.
_SECONDS_TO_FAIL_ALIKE = 1.0
_SECONDS_FOR_RANK_0 = 3.0
_STORE_TIMEOUT = timedelta(seconds=10)


class Watchdog:
    """Two threads that send this rank's heartbeat, and end the process when another rank fails or goes silent."""

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: float) -> None:
        self._store = store.clone()  # A connection serves one request at a time, and the caller's may wait for long.
        self._store.set_timeout(max(_STORE_TIMEOUT, timedelta(seconds=timeout)))
        self._rank, self._timeout = rank, timeout
        self._counts = {other: 0 for other in range(size) if other != rank}
        # Counted in this process's own beats, so that suspending the whole job is nobody's death.
        self._silence = dict.fromkeys(self._counts, 0.0)
        self._launcher = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None
        self._stop, self._printing = threading.Event(), threading.Lock()
        self._threads = [threading.Thread(target=job, daemon=True) for job in (self._beat, self._watch)]
        for thread in self._threads:
            thread.start()

    def has_left(self, rank: int) -> bool:
        return self._counts[rank] < 0

    def fail(self, message: str) -> None:
        """End the other ranks. Returns once one of all the ranks has printed one message."""
        self._tell(f"rank {self._rank}: {message}" if self._rank else message)

    def leave(self) -> None:
        """Tells the other ranks that this process is exiting, and why, if an exception ends it."""
        self._stop.set()
        for thread in self._threads:
            thread.join(_STORE_TIMEOUT.seconds)
        with contextlib.suppress(RuntimeError):
            if error := getattr(sys, "last_value", None):  # which Python sets for an exception that nothing caught
                self._store.compare_set("failure", "", f"rank {self._rank} stopped with {first_line(error)}")
            self._store.add(f"beats/{self._rank}", _LEFT)
        self._keep_store_open()

    def _keep_store_open(self) -> None:
        """Delays rank 0's exit if the store lives there, as it does with no torchrun, so the others can read why."""
        if self._rank == 0 and self._launcher is None:
            time.sleep(_SECONDS_TO_FAIL_ALIKE + 4 * _BEAT)

    def _beat(self) -> None:
        try:
            while not self._stop.wait(_BEAT):
                self._check_launcher()
                self._store.add(f"beats/{self._rank}", 1)
                for other, before in self._counts.items():
                    self._counts[other] = self._store.add(f"beats/{other}", 0)
                    if self._counts[other] != before:
                        self._silence[other] = 0.0
                if self._store.check(["failure"]):
                    failure = self._store.get("failure").decode()
                    if not self._stop.wait(_SECONDS_TO_FAIL_ALIKE):
                        self._end(failure)
        except RuntimeError:
            time.sleep(_BEAT)  # If the store was torchrun's, its socket closes before its children are told.
            self._check_launcher()
            if self._rank == 0 or not self.has_left(0):
                self._end("Lost contact with rank 0's machine. Check it, and run the job again.", has_store=False)
            self._stop.set()

    def _check_launcher(self) -> None:
        if self._launcher not in (None, os.getppid()):
            self._end("torchrun has gone, so its ranks stop too.", has_store=False)

    def _watch(self) -> None:
        """Times the others' silence. It has its own thread, as `_beat` blocks if the store drops off the network."""
        while not self._stop.wait(_BEAT):
            for other in self._silence:
                self._silence[other] += _BEAT
                if self._silence[other] > self._timeout and not self.has_left(other):
                    message = (
                        f"Rank {other} has given no sign of life for {self._timeout:g} s. Check its machine, or raise "
                        "HOTBLOCKS_RANK_TIMEOUT if it is only slow."
                    )
                    telling = threading.Thread(target=self._end, args=(message,), daemon=True)
                    telling.start()
                    telling.join(2 * _SECONDS_FOR_RANK_0)
                    self._end(message, has_store=False)

    def _tell(self, message: str) -> None:
        """Has rank 0 print the failure, unless it cannot. Until then no rank exits, as torchrun would kill the rest."""
        deadline = time.monotonic() + _SECONDS_FOR_RANK_0 * (self._rank > 0)
        try:
            self._store.compare_set("failure", "", message)
            while time.monotonic() < deadline and not self._store.check(["told"]):
                time.sleep(_BEAT / 5)
            with self._printing:
                if self._store.add("tellers", 1) == 1:
                    _print(message)
                    self._store.set("told", "")
        except RuntimeError:
            _print(message)

    def _end(self, message: str, *, has_store: bool = True) -> NoReturn:
        """Exits the process: the main thread may be in a collective or a compiler, where no exception reaches it."""
        if has_store:
            self._tell(message)
            self._keep_store_open()
        elif self._rank % int(os.environ.get("LOCAL_WORLD_SIZE", 1)) == 0:  # once on each machine
            _print(message)
        for child in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                child.kill()
        os._exit(FAILED)


def _print(message: str) -> None:
    # The terminal may have gone with the launcher, and sys.stderr is muted on most ranks.
    with contextlib.suppress(OSError):
        os.write(2, f"error: {message}\n".encode(errors="replace"))
