"""Starts a run's workers, and keeps one peer's failure from costing the others their results."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch

from hotblocks.bench.processes import Worker, WorkerError
from hotblocks.bench.ranks import RankWorkers
from hotblocks.bench.results import Measurements
from hotblocks.bench.step import Output
from hotblocks.bench.trial import OUTPUT_FILE

Say = Callable[[str], None]
Workers = dict[str, Worker | RankWorkers]


class WorkerPool:
    """The base of each benchmark's run. It launches workers, starts their peers and collects their outputs."""

    def __init__(self, scratch: Path, samples: dict[str, Measurements], say: Say) -> None:
        self._scratch, self._samples, self._say = scratch, samples, say

    def _launch(self, name: str) -> Worker | RankWorkers:
        return Worker(name, self._scratch, {"TORCHINDUCTOR_FREEZING": "0"})

    def _cold_starts(self, names: list[str]) -> None:
        """Time each peer's start from empty caches, in a process that then exits and leaves them filled."""
        with self._workers(names) as workers:
            for name in self._healthy(workers):
                with self._turn(name, workers[name], "cold start") as samples:
                    samples.cold = workers[name].ask("start")
                    workers[name].finish()

    def _warm_starts(self, workers: Workers, announce: str = "warm start") -> None:
        for name in self._healthy(workers):
            with self._turn(name, workers[name], announce) as samples:
                samples.warm = workers[name].ask("start")
                samples.cold = samples.cold or samples.warm
                samples.add_note(samples.warm.get("note", ""))
                workers[name].ask("warm_up")

    def _outputs(self, workers: Workers) -> dict[str, Output]:
        outputs = {}
        for name in self._healthy(workers):
            with self._turn(name, workers[name]):
                workers[name].ask("save_output")
                # Gradients are as large as the model. Windows cannot remove a file that is mapped.
                outputs[name] = torch.load(workers[name].home / OUTPUT_FILE, mmap=os.name == "posix")
        return outputs

    @contextmanager
    def _workers(self, names: list[str]) -> Iterator[Workers]:
        """Launch a fresh process for each peer. They import side by side, and all are idle before any is timed."""
        with ExitStack() as stack:
            workers = {}
            for name in self._healthy(names):
                workers[name] = self._launch(name)
                stack.callback(workers[name].kill)
            for name, worker in workers.items():
                with self._turn(name, worker):
                    worker.ask("ready")
            yield workers

    @contextmanager
    def _turn(self, name: str, worker: Worker | RankWorkers, announce: str = "") -> Iterator[Measurements]:
        """One peer's turn to work. A failure during the turn ends that peer's run and no other's."""
        if announce:
            self._say(f"{name}: {announce}")
        try:
            yield self._samples[name]
        except WorkerError as error:
            worker.kill()
            self._samples[name].status, self._samples[name].note = "failed", str(error)
            self._say(f"{name} failed: {error}")

    def _healthy(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if self._samples[name].status == "ok"]
