"""The order of a run: cold starts, warm starts, interleaved steps, then accuracy. One process works at a time."""

from __future__ import annotations

import tempfile
from dataclasses import replace
from pathlib import Path

import torch

from hotblocks.bench.capacity import release_memory
from hotblocks.bench.case import Case
from hotblocks.bench.crew import Crew, Say
from hotblocks.bench.machine import describe_machine
from hotblocks.bench.peers import PEERS, choose_peers
from hotblocks.bench.results import Results, Row, Samples, summarise
from hotblocks.bench.subject import prepare
from hotblocks.bench.trial import SUBJECT_FILE
from hotblocks.bench.verdicts import judge
from hotblocks.placement import choose_device, choose_dtype


def measure(case: Case, peers: str | None, rounds: int, say: Say) -> Results[Row]:
    case = place(case, say)
    names = choose_peers(peers, case.device)
    subject = prepare(case, names)
    release_memory(case.device)
    samples = {name: Samples() for name in names}
    for name, reason in subject.skipped.items():
        samples[name].status, samples[name].note = "skipped", reason
    with tempfile.TemporaryDirectory(prefix="hotblocks-bench-") as folder:
        torch.save(subject, Path(folder, SUBJECT_FILE))
        run = _Run(Path(folder), case.device, samples, say)
        run.cold_starts()
        outputs = run.warm_starts_and_steps(rounds)
    judge(subject, outputs, samples, say)
    settings = {**vars(subject.case), "weights": subject.weights, "parameters": subject.parameters, "rounds": rounds}
    return Results(settings, describe_machine(case.device), summarise(samples))


def place(case: Case, say: Say) -> Case:
    device = choose_device(case.device)
    # Unlike `generate`, float32 on every CPU, so that figures from different machines can be compared.
    asked = "float32" if case.dtype == "auto" and device.type == "cpu" else case.dtype
    dtype, note = choose_dtype(asked, device, has_vae=True)
    if note:
        say(note)
    return replace(case, device=str(device), dtype=str(dtype).removeprefix("torch."))


class _Run(Crew):
    def __init__(self, scratch: Path, device: str, samples: dict[str, Samples], say: Say) -> None:
        super().__init__(scratch, samples, say)
        self._device = device

    def cold_starts(self) -> None:
        self._cold_starts([name for name in self._samples if PEERS[name].has_caches])

    def warm_starts_and_steps(self, rounds: int) -> dict[str, torch.Tensor]:
        with self._workers(list(self._samples)) as workers:
            self._warm_starts(workers)
            for index in range(rounds):
                names = self._healthy(workers)
                self._say(f"Round {index + 1} of {rounds}")
                # Rotated, so that no peer always has the same place in a round.
                for place in range(len(names)):
                    name = names[(index + place) % len(names)]
                    with self._turn(name, workers[name]) as samples:
                        samples.steps.append(workers[name].ask("step"))
            return self._outputs(workers)

    def _environment(self, name: str) -> dict[str, str]:
        return PEERS[name].environment(self._device)
