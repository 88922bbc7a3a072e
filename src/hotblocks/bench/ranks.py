"""A peer that runs as several ranks: one process each, asked together and ended together."""

from __future__ import annotations

import os
import queue
import sys
import threading
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from hotblocks.bench.case import Case
from hotblocks.bench.processes import Worker, WorkerError
from hotblocks.errors import HotblocksError

CPU_RANKS = 2
_RANK, _MEETING_FILE = "HOTBLOCKS_BENCH_RANK", "rendezvous"


def count_ranks(device: torch.device) -> int:
    if device.type == "cpu":
        return CPU_RANKS
    if device != torch.device("cuda:0"):
        raise HotblocksError(
            f"--multiprocess cannot use {device}. Use --device cpu, or cuda with the GPUs in CUDA_VISIBLE_DEVICES."
        )
    return torch.cuda.device_count()


def threads_each(ranks: int) -> int:
    return max(1, torch.get_num_threads() // ranks)


class RankWorkers:
    """One `Worker` for each rank, behind the interface of one. The ranks share their caches, as on one machine."""

    def __init__(
        self, peer: str, scratch: Path, environment: dict[str, str], case: Case, caches: Path | None = None
    ) -> None:
        self.home = scratch / peer
        (self.home / _MEETING_FILE).unlink(missing_ok=True)  # the cold start's
        self._workers = [
            Worker(peer, scratch, {**environment, **_environment_of(rank, case)}, f"log-{rank}", caches)
            for rank in range(case.ranks)
        ]

    def ask(self, command: str) -> dict[str, Any]:
        """Ask every rank, and return rank 0's answer with the worst time and memory. A failure raises at once."""
        arrived: queue.SimpleQueue[tuple[int, dict[str, Any] | Exception]] = queue.SimpleQueue()

        def ask_one(rank: int) -> None:
            try:
                arrived.put((rank, self._workers[rank].ask(command)))
            except Exception as error:
                arrived.put((rank, error))

        for rank in range(len(self._workers)):
            threading.Thread(target=ask_one, args=(rank,), daemon=True).start()
        answers = {}
        for _ in self._workers:
            rank, answer = arrived.get()
            if isinstance(answer, Exception):
                raise WorkerError(f"rank {rank}: {answer}")
            answers[rank] = answer
        worst = {"seconds", "peak_bytes"} & answers[0].keys()
        return {**answers[0], **{name: max(answer[name] for answer in answers.values()) for name in worst}}

    def finish(self) -> None:
        for worker in self._workers:
            worker.dismiss()  # all first: NCCL ranks wait for each other as they leave
        for worker in self._workers:
            worker.finish()

    def kill(self) -> None:
        for worker in self._workers:
            worker.kill()


def _environment_of(rank: int, case: Case) -> dict[str, str]:
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = {_RANK: str(rank), "GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    if case.ranks > 1:
        environment["OMP_NUM_THREADS"] = environment["MKL_NUM_THREADS"] = str(threads_each(case.ranks))
    if case.ranks > 1 and case.device != "cpu":
        # Each calls its own GPU cuda:0, which is where the subject's tensors are.
        gpus = (os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(case.ranks)))).split(",")
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(gpus[(rank + step) % case.ranks] for step in range(case.ranks))
    return environment


def own_rank() -> int:
    return int(os.environ.get(_RANK, 0))


def meet(home: Path, case: Case) -> None:
    """Form the ranks' process group. They meet through a file, so that no port has to be chosen."""
    store = dist.FileStore(str(home / _MEETING_FILE), case.ranks)
    backend = dist.get_default_backend_for_device(case.device)
    dist.init_process_group(backend, store=store, rank=own_rank(), world_size=case.ranks)


def agree_on(count: int, device: torch.device) -> int:
    """Return rank 0's count on every rank. Ranks that took different numbers of steps would deadlock."""
    if not dist.is_initialized():
        return count
    shared = torch.tensor([count], device=device)
    dist.broadcast(shared, 0)
    return int(shared)
