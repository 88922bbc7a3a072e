"""This process among the others of its job."""

from __future__ import annotations

import atexit
import contextlib
import functools
import itertools
import json
import os
import re
import time
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from hotblocks import launch
from hotblocks.errors import HotblocksError, first_line
from hotblocks.parallel.watchdog import Watchdog

# A rank waits in a collective while another compiles. The watchdog deals with one that is dead.
_LONGEST_WAIT = timedelta(hours=1)
_SECONDS_BETWEEN_LOOKS = 0.02
# gloo raises a plain RuntimeError, so only the text tells.
_LOST_CONTACT = re.compile(r"gloo/transport|Connection (closed|reset) by peer")


class Ranks:
    """This process's connection to the other ranks. Its process group is its own, apart from the user's."""

    def __init__(self) -> None:
        timeout = launch.timeout()
        if is_ours := not dist.is_initialized():
            store, self.rank, self.size = _meet(timeout)
        else:
            store, self.rank, self.size = dist.group.WORLD.get_group_store(), dist.get_rank(), dist.get_world_size()  # type: ignore[union-attr]
        # torchrun keeps its store when it restarts the ranks.
        self._store = dist.PrefixStore(f"hotblocks/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
        self._rounds = itertools.count()
        self.watchdog = Watchdog(self._store, self.rank, self.size, timeout)
        atexit.register(self.watchdog.leave)
        # Sizes travel by gloo also on GPUs, where reading one back would stall the device.
        backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() and dist.is_nccl_available() else "cpu:gloo"
        with explaining_lost_contact():
            if is_ours:
                own_store = dist.PrefixStore("default", self._store)
                dist.init_process_group(backend, store=own_store, rank=self.rank, world_size=self.size)
                atexit.register(_destroy_groups)
            self.group: Any = dist.new_group(backend=backend, timeout=_LONGEST_WAIT)

    def share(self, value: Any) -> list[Any]:
        """Each rank's value, as JSON. It waits for as long as the others are alive."""
        name = f"shared/{next(self._rounds)}"
        with explaining_lost_contact():
            self._store.set(f"{name}/{self.rank}", json.dumps(value))
            return [self._wait_for(f"{name}/{rank}", rank) for rank in range(self.size)]

    def gather_numbers(self, numbers: list[int]) -> list[list[int]]:
        gathered = [torch.empty(len(numbers), dtype=torch.int64, device="cpu") for _ in range(self.size)]
        dist.all_gather(gathered, torch.tensor(numbers, device="cpu"), group=self.group)
        return [row.tolist() for row in gathered]

    def _wait_for(self, key: str, rank: int) -> Any:
        while not self._store.check([key]):
            if self.watchdog.has_left(rank) and not self._store.check([key]):
                raise HotblocksError(f"Rank {rank} ended early. Give every rank the same command.")
            time.sleep(_SECONDS_BETWEEN_LOOKS)
        return json.loads(self._store.get(key))


@functools.cache
def join() -> Ranks:
    """Connects to the other ranks. Every rank has to call this, and the first call waits for the others."""
    return Ranks()


@contextlib.contextmanager
def explaining_lost_contact() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not isinstance(error, dist.DistError) and not _LOST_CONTACT.search(str(error)):
            raise
        raise HotblocksError(
            "Another rank has stopped, or cannot be reached. Look for its error, and run the job again."
        ) from error


def _meet(timeout: float) -> tuple[dist.Store, int, int]:
    try:
        return next(dist.rendezvous("env://", timeout=timedelta(seconds=timeout)))
    except (RuntimeError, ValueError) as error:
        raise HotblocksError(
            f"The ranks did not meet ({first_line(error)}). Check MASTER_ADDR and MASTER_PORT, and that all started."
        ) from error


def _destroy_groups() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
