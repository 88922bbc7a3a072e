"""Background threads for reading weights.

A pool's lasting threads would not survive a fork, or the main thread's end.
"""

from __future__ import annotations

import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

_QUEUES: weakref.WeakSet[SerialQueue] = weakref.WeakSet()


class SerialQueue:
    """Runs jobs one at a time, in the order of their submission."""

    def __init__(self) -> None:
        self._jobs: deque[tuple[Future[Any], Callable[[], Any]]] = deque()
        self._running = threading.Lock()
        _QUEUES.add(self)

    def submit(self, job: Callable[[], Any]) -> Future[Any]:
        self._jobs.append((future := Future[Any](), job))
        threading.Thread(target=self.finish, name="hotblocks-weights").start()
        return future

    def finish(self) -> None:
        """Return once all jobs are done."""
        with self._running:
            while self._jobs:
                future, job = self._jobs.popleft()
                try:
                    if future.set_running_or_notify_cancel():
                        future.set_result(job())
                except BaseException as error:
                    future.set_exception(error)
                    if not isinstance(error, Exception):
                        raise


def share_out(jobs: Sequence[Callable[[], Any]], threads: int) -> None:
    """Runs all the jobs, on this thread and `threads` - 1 others."""
    waiting = deque(jobs)

    def work() -> None:
        while True:
            try:
                job = waiting.popleft()
            except IndexError:
                return
            job()

    helpers = [SerialQueue().submit(work) for _ in range(threads - 1)]
    try:
        work()
    finally:
        waiting.clear()
        errors = [error for helper in helpers if (error := helper.exception())]  # which waits for each
    if errors:
        raise errors[0]


def _finish_all() -> None:
    for queue in list(_QUEUES):
        queue.finish()


def _unlock_all() -> None:
    for queue in _QUEUES:
        queue._running = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_finish_all, after_in_child=_unlock_all)
