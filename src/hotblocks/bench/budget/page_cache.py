"""Putting files into the page cache or out of it, and seeing what a process really reads."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable
from pathlib import Path

import psutil

CAN_EVICT = hasattr(os, "posix_fadvise")
_QUIET_SECONDS, _POLL_SECONDS, _PATIENCE_SECONDS = 0.3, 0.02, 120.0
_POLLING_BYTES = 2**14  # asking for the counts is itself a small read


def evict(files: Iterable[str]) -> None:
    for name in files if CAN_EVICT else ():
        with open(name, "rb") as file:
            os.fsync(file.fileno())  # dirty pages would stay
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def fill(files: Iterable[str]) -> None:
    buffer = bytearray(2**24)
    for name in files:
        with open(name, "rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def nameless_files(folder: Path) -> list[str]:
    """Paths by which the parent can reach this process's spill file, while it lives. Only Linux has them."""
    links = Path(f"/proc/{os.getpid()}/fd").glob("*")
    return [str(link) for link in links if link.resolve().parent == folder.resolve() and not link.stat().st_nlink]


def bytes_from_disk() -> int | None:
    """What this process has fetched from storage so far, by reads and page faults alike. macOS does not count it."""
    process = psutil.Process()
    return process.io_counters().read_bytes if hasattr(process, "io_counters") else None


def wait_for_reads() -> float:
    """Return once this process has stopped reading, with how long it went on. Waiting for a disk takes no CPU time."""
    process = psutil.Process()

    def progress() -> int:
        if not hasattr(process, "io_counters"):
            return 0
        counts = process.io_counters()
        return counts.read_bytes + getattr(counts, "read_chars", 0)

    began = last = time.perf_counter()
    seen, worked = progress(), time.process_time()
    while (now := time.perf_counter()) - last < _QUIET_SECONDS and now - began < _PATIENCE_SECONDS:
        time.sleep(_POLL_SECONDS)
        before, seen = seen, progress()
        worked_before, worked = worked, time.process_time()
        # One long read from the page cache is counted only when it ends, but it keeps a core busy.
        if seen - before > _POLLING_BYTES or worked - worked_before > _POLL_SECONDS / 2:
            last = time.perf_counter()
    return last - began
