"""Holds a bundle's graphs to what the model's own code does, where its attributes and weights do not settle that."""

from __future__ import annotations

import threading
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from hotblocks.accuracy import relative_rmse
from hotblocks.bundles import machine, transcripts
from hotblocks.bundles.arguments import Arguments, tensors
from hotblocks.bundles.checking import checked_error
from hotblocks.bundles.graphs import Flat, LoadedGraph
from hotblocks.bundles.identity import named_tensors
from hotblocks.bundles.transcripts import KeepsTensorError, Transcript
from hotblocks.compiler.snapshot.values import digest
from hotblocks.errors import CannotCompileError

_MOST_REMEMBERED_CALLS = 1024
_ROUNDING = 1e-5
_OTHER_CALLS = "its code does not do what it did at export: it was patched, or something that it reads has changed"


@dataclass
class _Checked:
    """A module's flat form, and the transcript that its later calls must repeat."""

    flat: Flat
    weights: list[Tensor]
    transcript: Transcript | None = None  # if it repeats itself


class EagerCheck:
    """Runs the first call of each shape in eager too, and compares. Later calls must make the same torch calls."""

    def __init__(self, facts: Mapping[str, Any], backend: str, *, every_call: bool) -> None:
        """Library code does the same each time, so without `every_call` each graph is compared once."""
        self.digests: dict[str, str] = {}  # of transcripts, by what they are of
        self._exported: Mapping[str, str] = facts.get("transcripts", {})
        self._rounding = max([_ROUNDING, *(2 * error for error in facts.get("errors", ()))])
        versions = machine.versions(backend)
        self._software, self._every_call = (versions["torch"], versions["diffusers"]), every_call
        self._checked: dict[Hashable, _Checked] = {}
        self._lock = threading.Lock()

    def check(
        self, path: str, graph: LoadedGraph, module: nn.Module, arguments: Arguments, outputs: Sequence[Tensor]
    ) -> None:
        """Raises CannotCompileError if the module's own code would not give these outputs."""
        key: Hashable = path, graph
        if not self._every_call and key in self._checked:
            return
        inputs = list(graph.named_inputs(module, arguments).values())
        signature = tuple((tensor.dtype, tensor.shape, tensor.device.type) for tensor in inputs)
        key = (key, signature) if self._every_call else key
        with self._lock, torch.no_grad():
            if (checked := self._checked.get(key)) is None:
                flat = Flat(module, graph.form, arguments, inputs[0].device, detaches=False)
                checked = _Checked(flat, list(named_tensors(flat).values()))
            if checked.transcript is None:
                self._compare(checked, inputs, outputs, digest([path, repr(signature), *self._software]))
            elif not _repeats_transcript(checked, checked.transcript, inputs):
                raise CannotCompileError(_OTHER_CALLS)
            if len(self._checked) > _MOST_REMEMBERED_CALLS:
                self._checked.clear()
            self._checked[key] = checked

    def _compare(self, checked: _Checked, inputs: list[Tensor], outputs: Sequence[Tensor], name: str) -> None:
        transcript, eager = _record(checked, inputs)
        if not all(tensor.isfinite().all() for tensor in (*eager, *outputs)):
            if all(tensor.isfinite().all() for tensor in eager) or all(tensor.isfinite().all() for tensor in outputs):
                raise CannotCompileError("only one of its graph and its own code returns NaNs or infinities")
            return  # The input is at fault, and the next one is compared.
        if not self._are_close(outputs, eager):
            if not self._are_close(_record(checked, inputs)[1], eager):  # Noise would pass for rounding.
                raise CannotCompileError("its code gives another result each time, as when it draws random numbers")
            checked_error(tensors(list(outputs)), tensors(eager), checked.flat, {"inputs": tuple(inputs)})
        if transcript.reads_values:
            return
        if not _repeats_transcript(checked, transcript, inputs):  # A first run may fill a cache.
            transcript, _ = _record(checked, inputs)
            if not _repeats_transcript(checked, transcript, inputs):
                return
        self.digests[name] = transcript.digest()
        if self._exported.get(name, self.digests[name]) != self.digests[name]:
            raise CannotCompileError(_OTHER_CALLS)
        checked.transcript = transcript

    def _are_close(self, outputs: Sequence[Tensor], eager: Sequence[Tensor]) -> bool:
        """Whether the outputs are as close to eager's as at export, which saves a run in a wider dtype."""
        if [(each.shape, each.dtype) for each in outputs] != [(each.shape, each.dtype) for each in eager]:
            return False
        pairs = zip(outputs, eager, strict=True)
        return all(torch.equal(got, want) or relative_rmse(got, want) <= self._rounding for got, want in pairs)


def _record(checked: _Checked, inputs: list[Tensor]) -> tuple[Transcript, list[Tensor]]:
    """Records a run on copies of the inputs, since some models write into their arguments."""
    return transcripts.record(checked.flat.once, [tensor.clone() for tensor in inputs], checked.weights)


def _repeats_transcript(checked: _Checked, transcript: Transcript, inputs: list[Tensor]) -> bool:
    try:
        return transcripts.repeats(transcript, checked.flat.once, len(inputs), checked.weights)
    except KeepsTensorError:
        _record(checked, inputs)  # so that what it is left with has values
        raise
