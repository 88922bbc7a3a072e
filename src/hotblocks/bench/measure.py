"""The order of a run: cold starts, warm starts, interleaved steps, then accuracy. One process works at a time."""

from __future__ import annotations

import gc
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import torch

from hotblocks.bench.accuracy import matches_eager, relative_rmse
from hotblocks.bench.case import Case
from hotblocks.bench.machine import describe_machine
from hotblocks.bench.peers import BASELINE, PEERS, choose_peers
from hotblocks.bench.processes import Worker, WorkerError
from hotblocks.bench.reference import reference_output
from hotblocks.bench.results import Results, Samples, summarise
from hotblocks.bench.subject import Subject, prepare
from hotblocks.bench.trial import OUTPUT_FILE, SUBJECT_FILE
from hotblocks.errors import first_line
from hotblocks.placement import choose_device, choose_dtype

Say = Callable[[str], None]


def measure(case: Case, peers: str | None, rounds: int, say: Say) -> Results:
    case = _place(case, say)
    names = choose_peers(peers, case.device)
    subject = prepare(case, names)
    _release_memory(case.device)
    samples = {name: Samples() for name in names}
    for name, reason in subject.skipped.items():
        samples[name].status, samples[name].note = "skipped", reason
    with tempfile.TemporaryDirectory(prefix="hotblocks-bench-") as folder:
        torch.save(subject, Path(folder, SUBJECT_FILE))
        run = _Run(Path(folder), case.device, samples, say)
        run.cold_starts()
        outputs = run.warm_starts_and_steps(rounds)
    _judge(subject, outputs, samples, say)
    settings = {**vars(subject.case), "weights": subject.weights, "parameters": subject.parameters, "rounds": rounds}
    return Results(settings, describe_machine(case.device), summarise(samples))


def _place(case: Case, say: Say) -> Case:
    device = choose_device(case.device)
    # Unlike `generate`, float32 on every CPU, so that figures from different machines can be compared.
    asked = "float32" if case.dtype == "auto" and device.type == "cpu" else case.dtype
    dtype, note = choose_dtype(asked, device, has_vae=True)
    if note:
        say(note)
    return replace(case, device=str(device), dtype=str(dtype).removeprefix("torch."))


class _Run:
    def __init__(self, scratch: Path, device: str, samples: dict[str, Samples], say: Say) -> None:
        self._scratch, self._device, self._samples, self._say = scratch, device, samples, say

    def cold_starts(self) -> None:
        with self._workers([name for name in self._samples if PEERS[name].has_caches]) as workers:
            for name in self._healthy(workers):
                with self._turn(name, workers[name], "cold start") as samples:
                    samples.cold = workers[name].ask("start")
                    workers[name].finish()

    def warm_starts_and_steps(self, rounds: int) -> dict[str, torch.Tensor]:
        outputs = {}
        with self._workers(list(self._samples)) as workers:
            for name in self._healthy(workers):
                with self._turn(name, workers[name], "warm start") as samples:
                    samples.warm = workers[name].ask("start")
                    samples.cold = samples.cold or samples.warm
                    workers[name].ask("warm_up")
            for index in range(rounds):
                names = self._healthy(workers)
                self._say(f"Round {index + 1} of {rounds}")
                # Rotated, so that no peer always has the same place in a round.
                for place in range(len(names)):
                    name = names[(index + place) % len(names)]
                    with self._turn(name, workers[name]) as samples:
                        samples.steps.append(workers[name].ask("step"))
            for name in self._healthy(workers):
                with self._turn(name, workers[name]):
                    workers[name].ask("save_output")
                    outputs[name] = torch.load(workers[name].home / OUTPUT_FILE)
        return outputs

    @contextmanager
    def _workers(self, names: list[str]) -> Iterator[dict[str, Worker]]:
        """Fresh processes. They do their imports side by side, and all are idle before any is timed."""
        with ExitStack() as stack:
            workers = {}
            for name in self._healthy(names):
                workers[name] = Worker(name, self._scratch, PEERS[name].environment(self._device))
                stack.callback(workers[name].kill)
            for name, worker in workers.items():
                with self._turn(name, worker):
                    worker.ask("ready")
            yield workers

    @contextmanager
    def _turn(self, name: str, worker: Worker, announce: str = "") -> Iterator[Samples]:
        """A failure here ends this peer's run and no other's."""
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


def _judge(subject: Subject, outputs: dict[str, torch.Tensor], samples: dict[str, Samples], say: Say) -> None:
    if (eager := outputs.get(BASELINE)) is None:
        return

    def reference_in(dtype: torch.dtype) -> torch.Tensor | None:
        say(f"Computing the reference in {str(dtype).removeprefix('torch.')}")
        _release_memory(subject.case.device)
        try:
            return reference_output(subject.build(), subject.step, dtype)
        except (MemoryError, RuntimeError, TypeError) as error:
            # The timings are too dear to lose over it.
            samples[BASELINE].note = f"outputs are compared with eager's, as the reference failed ({first_line(error)})"
            return None

    is_reference = subject.case.dtype == "float64" or (subject.case.device, subject.case.dtype) == ("cpu", "float32")
    reference = eager if is_reference else reference_in(torch.float32)
    for_verdict = eager if reference is None else reference
    # The rule wants float64 for a float32 model. What passes against eager itself passes against any reference, so
    # that slow run is made only when it could change a verdict.
    if subject.case.dtype == "float32":
        undecided = not all(matches_eager(output, eager, eager) for output in outputs.values())
        precise = reference_in(torch.float64) if undecided else None
        for_verdict = eager if precise is None else precise
    for name, output in outputs.items():
        samples[name].matches_eager = matches_eager(output, eager, for_verdict)
        if reference is not None and output.shape == reference.shape:
            samples[name].error = relative_rmse(output, reference)


def _release_memory(device: str) -> None:
    gc.collect()
    if hasattr(backend := torch.get_device_module(device), "empty_cache"):
        backend.empty_cache()
