"""Binds a stored graph to a block's weights as an engine, which copies them and is made again when they change."""

from __future__ import annotations

from collections.abc import Sequence
from operator import attrgetter, is_
from typing import Any

import torch
from torch import Tensor

from hotblocks import _torch
from hotblocks._torch import Function
from hotblocks.checksums import SEALS
from hotblocks.compiler.backends.engines import Weightless
from hotblocks.compiler.call import as_real
from hotblocks.compiler.reasons import why_failed
from hotblocks.errors import CannotCompileError, is_out_of_memory

_LAYOUT = attrgetter("dtype", "shape")


class WeightWatch:
    """Notices other weights, or any write to these. It reads only those that torch cannot vouch for."""

    def __init__(self, weights: Sequence[Tensor]) -> None:
        self._weights = list(weights)
        self._counted = [weight for weight in weights if not weight.is_inference()]
        self._classes, self._marks = list(map(type, weights)), self._read_marks()
        self._sealed_at: int | None = None  # the count of seals when each of these last had one
        self._checksums = list(map(SEALS.checksum, weights))

    def holds_for(self, weights: Sequence[Tensor]) -> bool:
        is_same = len(weights) == len(self._weights) and all(map(is_, weights, self._weights))
        if not is_same or list(map(type, weights)) != self._classes or self._read_marks() != self._marks:
            return False
        if all(map(_torch.is_marked_unwritten, weights)) and self._sealed_at == SEALS.count:
            return True
        count = SEALS.count
        if list(map(SEALS.checksum, weights)) != self._checksums:
            return False
        self._sealed_at = count if all(map(SEALS.cover, weights)) else None
        return True

    def _read_marks(self) -> list[list[Any]]:
        reads = _torch.address, Tensor.storage_offset, Tensor.stride, _LAYOUT
        return [_torch.write_counts(self._counted), *(list(map(read, self._weights)) for read in reads)]


class Binding:
    """An engine that holds some of one block's weights. It takes the others as inputs."""

    def __init__(self, graph: Weightless, weights: list[Tensor], inputs: list[Tensor], held: list[int]) -> None:
        self._held, self._free = held, sorted(set(range(len(weights))) - set(held))
        self._watch = WeightWatch([weights[at] for at in held])
        device = (*weights, *inputs)[0].device
        with torch.inference_mode(False), torch.no_grad(), torch.autocast(device.type, enabled=False):
            self._function: Function = graph.bind([*map(as_real, map(_torch.unowned, weights)), *inputs], held)

    def holds_for(self, weights: list[Tensor], held: list[int]) -> bool:
        return held == self._held and self._watch.holds_for([weights[at] for at in held] if self._free else weights)

    def run(self, weights: list[Tensor], inputs: list[Tensor]) -> Sequence[Tensor]:
        return self._function([*(as_real(weights[at]) for at in self._free), *inputs])


class Binder:
    """Makes the engines of one stored graph. Each block keeps its own, so that they go when it does."""

    def __init__(self, graph: Weightless, weight_count: int) -> None:
        self._graph, self._weight_count = graph, weight_count
        self._spare: Binding | None = None
        self._failure: str | None = None

    def __call__(self, tensors: list[Tensor]) -> Sequence[Tensor]:
        """Runs a new graph for its check. The engine is kept for the block that asks next."""
        weights, inputs = tensors[: self._weight_count], tensors[self._weight_count :]
        self._spare = binding = self.bind(weights, inputs, list(range(len(weights))))
        return binding.run(weights, inputs)

    def bind(self, weights: list[Tensor], inputs: list[Tensor], held: list[int]) -> Binding:
        if self._failure:
            raise CannotCompileError(self._failure)
        binding, self._spare = self._spare, None
        if binding is None or not binding.holds_for(weights, held):
            del binding  # before its successor takes as much memory
            try:
                binding = Binding(self._graph, weights, inputs, held)
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                cause = error if isinstance(error, CannotCompileError) else why_failed(error)
                self._failure = f"its engine could not be made: {cause}"
                raise CannotCompileError(self._failure) from error
        if not held:
            self._spare = binding  # With no weights of its own, one serves every block.
        return binding
