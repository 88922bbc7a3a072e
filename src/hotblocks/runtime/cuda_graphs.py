"""Replays compiled blocks as CUDA graphs. Nothing that it returns aliases memory that a replay writes."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from hotblocks.compiler.graph import Graph
from hotblocks.errors import first_line
from hotblocks.runtime.accelerator import GRAPH_POOLS, GraphPool

# True CFG alternates two prompt lengths, so this keeps two resolutions. The least recently used goes first.
MOST_SHAPES = 4
# Above this many elements in and out, kernels outlast their launches, and the copies cost more than a graph saves.
_MOST_ELEMENTS_THAT_PAY = 2**21


@dataclass
class _Stage:
    """One graph at one set of shapes. All its blocks share these buffers, so memory does not grow with depth."""

    pool: GraphPool
    inputs: list[Tensor]
    outputs: list[Tensor]
    replays: dict[Hashable, tuple[list[int], Callable[[], None]]] = field(default_factory=dict)


class CudaGraphs:
    def __init__(self, *, always: bool, notify: Callable[[str], None], note: Callable[[str], None]) -> None:
        self._always, self._notify, self._note = always, notify, note
        self._stages: dict[Graph, OrderedDict[Hashable, _Stage]] = {}
        self._refused: set[Graph] = set()
        self._lock = threading.Lock()
        self._captures = self._replays = self._evictions = 0

    def run(
        self, name: str, graph: Graph, weights: list[Tensor], inputs: list[Tensor], device: torch.device
    ) -> Sequence[Tensor]:
        shapes = tuple(tensor.shape for tensor in inputs)
        with self._lock:
            stages = self._stages.setdefault(graph, OrderedDict())
            if shapes in stages:
                stages.move_to_end(shapes)
                with stages[shapes].pool.in_order():
                    return self._replay(name, graph, stages[shapes], weights, inputs)
            # The first call at a shape runs directly. It tunes kernels, and shows the outputs' sizes.
            outputs = graph.run([*weights, *inputs])
            if self._should_capture(name, graph, [*inputs, *outputs]):
                if len(stages) == MOST_SHAPES:
                    stages.popitem(last=False)
                    self._evictions += 1
                with torch.inference_mode(False):  # the next call may come from outside it
                    buffers = list(map(torch.empty_like, inputs)), list(map(torch.empty_like, outputs))
                stages[shapes] = _Stage(GRAPH_POOLS[device.type](device), *buffers)
            return outputs

    def statistics(self) -> dict[str, int]:
        stages = [stage for by_shape in self._stages.values() for stage in by_shape.values()]
        return {
            "captures": self._captures,
            "replays": self._replays,
            "evictions": self._evictions,
            "buffer_bytes": sum(buffer.nbytes for stage in stages for buffer in (*stage.inputs, *stage.outputs)),
        }

    def _should_capture(self, name: str, graph: Graph, tensors: list[Tensor]) -> bool:
        if graph in self._refused:
            return False
        if graph.capture_obstacle:
            self._refuse(name, graph, graph.capture_obstacle)
            return False
        if not self._always and sum(tensor.numel() for tensor in tensors) > _MOST_ELEMENTS_THAT_PAY:
            self._note("No CUDA graphs at the larger sizes, where launching is not what takes the time.")
            return False
        return True

    def _replay(
        self, name: str, graph: Graph, stage: _Stage, weights: list[Tensor], inputs: list[Tensor]
    ) -> Sequence[Tensor]:
        for buffer, tensor in zip(stage.inputs, inputs, strict=True):
            buffer.copy_(tensor)
        # A capture holds the weights' addresses, and `.to()` or an offload hook moves them.
        addresses = [weight.data_ptr() for weight in weights]
        if name not in stage.replays or stage.replays[name][0] != addresses:
            operands, buffers = [*(weight.detach() for weight in weights), *stage.inputs], stage.outputs

            def work() -> None:
                for buffer, output in zip(buffers, graph.run(list(operands)), strict=True):
                    buffer.copy_(output)

            try:
                stage.replays[name] = addresses, stage.pool.capture(work)
            except RuntimeError as error:
                self._refuse(name, graph, f"capturing failed ({first_line(error)})")
                return graph.run([*weights, *inputs])
            self._captures += 1
        stage.replays[name][1]()
        self._replays += 1
        return [buffer.clone() for buffer in stage.outputs]

    def _refuse(self, name: str, graph: Graph, reason: str) -> None:
        self._refused.add(graph)
        self._stages[graph].clear()
        (self._notify if self._always else self._note)(f"{name} runs compiled but without CUDA graphs: {reason}.")
