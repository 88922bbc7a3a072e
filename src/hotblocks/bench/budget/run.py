"""The order of work in `bench --memory`: compiling in separate processes, then each batch's interleaved rounds."""

from __future__ import annotations

import os
from typing import Any

from hotblocks.bench.budget import page_cache
from hotblocks.bench.budget.peers import BUDGET_PEERS, RESIDENT
from hotblocks.bench.budget.results import CACHED, UNCACHED
from hotblocks.bench.step import Output
from hotblocks.bench.timing import rotated
from hotblocks.bench.worker_pool import WorkerPool, Workers


class BudgetRun(WorkerPool):
    """Times the rows a batch at a time, each batch beside the resident row."""

    def fill_caches(self, at_once: int) -> None:
        """Compile, and let diffusers write its files, so that neither is in a measured process's peak."""
        names = [name for name in self._samples if BUDGET_PEERS[name].compiled or name == "diffusers"]
        for batch in _in_batches(self._healthy(names), at_once):
            self._cold_starts(batch)

    def measure_batches(self, at_once: int, rounds: int, states: list[str] | None) -> dict[str, Output]:
        """Time every row and return its output.

        `states` holds cached, uncached or both. It is None on a GPU, where steps read no file.
        """
        outputs = {}
        with self._workers([name for name in self._samples if name == RESIDENT]) as baseline:
            self._warm_starts(baseline)
            others = self._healthy(name for name in self._samples if name != RESIDENT)
            for names in _in_batches(others, at_once) or [[]]:
                with self._workers(names) as workers:
                    self._warm_starts(workers)
                    for index in range(rounds):
                        self._round(index, rounds, {**baseline, **workers}, states)
                    outputs.update(self._outputs(workers))
            return {**self._outputs(baseline), **outputs}

    def _round(self, index: int, rounds: int, workers: Workers, states: list[str] | None) -> None:
        turns = [(name, state) for name in workers for state in (states if states and name != RESIDENT else [CACHED])]
        taken: dict[tuple[str, str], dict[str, Any]] = {}
        for name, state in rotated(turns, index):
            if not self._healthy([name]):
                continue
            reads_files = states is not None and name != RESIDENT
            if reads_files:
                self._arrange_files(name, state)
            with self._turn(name, workers[name]) as samples:
                step = taken[name, state] = {**workers[name].ask("step"), "state": state}
                samples.steps.append(step)
                label = f"{name}, {state}" if reads_files else name
                self._say(f"Round {index + 1} of {rounds}: {label}, {step['seconds']:.2f} s")
        if baseline := taken.get((RESIDENT, CACHED)):
            for step in taken.values():
                step["ratio_to_resident"] = step["seconds"] / baseline["seconds"]

    def _arrange_files(self, name: str, state: str) -> None:
        """Put the row's files into the page cache or out of it, as `state` asks."""
        own = self._samples[name].warm["files"]
        if state == UNCACHED:
            page_cache.evict(own)
            return
        # There may be room for one copy of the weights only, and the kernel might keep the wrong one.
        others = {file for row in self._samples.values() for file in row.warm.get("files", ())} - set(own)
        page_cache.evict(filter(os.path.exists, others))  # A spill file goes with its row's process.
        page_cache.fill(own)


def _in_batches(names: list[str], size: int) -> list[list[str]]:
    return [names[start : start + size] for start in range(0, len(names), size)]
