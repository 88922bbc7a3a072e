"""One peer's run inside its worker. Each public method is a command of the parent's; they come in this order."""

from __future__ import annotations

import math
import time
from pathlib import Path
from typing import Any

import torch

import hotblocks.api  # noqa: F401 (like torch.compile's, its import is no part of a start)
from hotblocks.bench.peak_memory import PeakMemory
from hotblocks.bench.peers import PEERS
from hotblocks.bench.step import flatten
from hotblocks.bench.subject import Subject

SUBJECT_FILE, OUTPUT_FILE = "subject.pt", "output.pt"
SHORTEST_TURN_SECONDS = 0.2


class Trial:
    def __init__(self, peer: str, scratch: Path, subject: Subject) -> None:
        self._name, self._home, self._subject = peer, scratch / peer, subject
        self._device = torch.device(self._subject.case.device)
        if self._device.index is not None:
            torch.accelerator.set_device_index(self._device)
        self._memory = PeakMemory(self._device)

    def ready(self) -> dict[str, Any]:
        return {}

    def start(self) -> dict[str, Any]:
        """Build the model, then time the peer's own call and the first step together."""
        peer, model = PEERS[self._name], self._subject.build()
        began = self._now()
        self._call = peer.apply(model, self._subject.case)
        self._time(1)
        return {"seconds": self._now() - began, **peer.counters(model)}

    def warm_up(self) -> dict[str, Any]:
        # torch.compile records its CUDA graphs in the second call, and first replays them in the third.
        seconds = min(self._time(1) for _ in range(1 if self._device.type == "cpu" else 3))
        self._repeats = math.ceil(SHORTEST_TURN_SECONDS / seconds)
        self._memory.reset()
        return {}

    def step(self) -> dict[str, Any]:
        if self._repeats > 1:
            self._time(1)  # waking threads and refilling caches would show in so short a step
        seconds = self._time(self._repeats)
        return {"seconds": seconds, "peak_bytes": self._memory.read(), "memory_method": self._memory.method}

    def save_output(self) -> dict[str, Any]:
        """The last step's, so that a fault that comes with replaying is seen."""
        torch.save(flatten(self._output), self._home / OUTPUT_FILE)
        return {}

    def _time(self, repeats: int) -> float:
        began = self._now()
        for _ in range(repeats):
            self._output = None  # a live output makes torch.compile's CUDA graphs record again
            self._output = self._subject.step.run(self._call)
        return (self._now() - began) / repeats

    def _now(self) -> float:
        if self._device.type != "cpu":
            torch.accelerator.synchronize(self._device)
        return time.perf_counter()
