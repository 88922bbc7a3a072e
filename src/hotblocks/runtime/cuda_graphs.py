"""Replays compiled blocks as CUDA graphs. Nothing that it returns aliases memory that a replay writes."""

from __future__ import annotations

import threading
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from hotblocks.compiler.graph import Graph
from hotblocks.errors import first_line
from hotblocks.runtime.accelerator import GRAPH_POOLS, GraphPool

# For each block. True CFG alternates two prompt lengths, so this keeps two resolutions.
MOST_SHAPES = 4
# Above this many elements in and out, kernels outlast their launches, and the copies cost more than a graph saves.
_MOST_ELEMENTS_THAT_PAY = 2**21
MOST_CAPTURES_IN_A_ROW = 3


@dataclass
class _Stage:
    """One graph at one set of shapes. All its blocks share it, so memory does not grow with depth."""

    pool: GraphPool
    inputs: list[Tensor]
    outputs: list[Tensor]


@dataclass
class _Slot:
    """One block at one set of shapes. Once the last slot of a stage is dropped, so is the stage's memory."""

    output_layouts: list[Tensor]  # on the meta device
    stage: _Stage | None = None
    replay: Callable[[], None] | None = None
    addresses: list[int] | None = None
    captures_in_a_row: int = 0


class CudaGraphs:
    def __init__(self, *, always: bool, notify: Callable[[str], None], note: Callable[[str], None]) -> None:
        self._always, self._notify, self._note = always, notify, note
        self._slots: dict[tuple[str, int], OrderedDict[Hashable, _Slot]] = defaultdict(OrderedDict)
        self._stages: WeakValueDictionary[Hashable, _Stage] = WeakValueDictionary()
        self._refused: set[Graph] = set()
        self._lock = threading.Lock()
        self._captures = self._replays = self._evictions = 0

    def run(
        self, name: str, place: int, graph: Graph, weights: list[Tensor], inputs: list[Tensor], device: torch.device
    ) -> Sequence[Tensor]:
        """A streamed block is captured once for each `place` in the ring that its weights turn up in."""
        key = (graph, *(tensor.shape for tensor in inputs))
        with self._lock:
            slots = self._slots[name, place]
            if graph in self._refused:
                slots.pop(key, None)
            elif key in slots:
                slots.move_to_end(key)
                stage = self._stage(key, slots[key], inputs, device)
                with stage.pool.in_order():
                    if replay := self._capture(name, graph, slots[key], stage, weights, inputs):
                        replay()
                        self._replays += 1
                        return [buffer.clone() for buffer in stage.outputs]
            # A block's first call at a shape runs directly. That tunes kernels, and a shape seen once costs nothing.
            outputs = graph.run([*weights, *inputs])
            if self._should_capture(name, graph, [*inputs, *outputs]):
                if len(slots) == MOST_SHAPES:
                    self._evictions += slots.popitem(last=False)[1].replay is not None
                slots[key] = _Slot([torch.empty_like(output, device="meta") for output in outputs])
            return outputs

    def statistics(self) -> dict[str, int]:
        buffers = [buffer for stage in self._stages.values() for buffer in (*stage.inputs, *stage.outputs)]
        return {
            "captures": self._captures,
            "replays": self._replays,
            "evictions": self._evictions,
            "buffer_bytes": sum(buffer.nbytes for buffer in buffers),
        }

    def _should_capture(self, name: str, graph: Graph, tensors: list[Tensor]) -> bool:
        if graph.capture_obstacle:
            self._refuse(name, graph, graph.capture_obstacle)
        if graph in self._refused:
            return False
        if not self._always and sum(tensor.numel() for tensor in tensors) > _MOST_ELEMENTS_THAT_PAY:
            self._note("No CUDA graphs at the larger sizes, where launching is not what takes the time.")
            return False
        return True

    def _stage(self, key: Hashable, slot: _Slot, inputs: list[Tensor], device: torch.device) -> _Stage:
        stage = self._stages.get(key)
        if stage is None:
            with torch.inference_mode(False):  # a later call may come from outside it
                outputs = [torch.empty_like(layout, device=device) for layout in slot.output_layouts]
                stage = _Stage(GRAPH_POOLS[device.type](device), list(map(torch.empty_like, inputs)), outputs)
            self._stages[key] = stage
        slot.stage = stage
        return stage

    def _capture(
        self, name: str, graph: Graph, slot: _Slot, stage: _Stage, weights: list[Tensor], inputs: list[Tensor]
    ) -> Callable[[], None] | None:
        """Fill the stage's inputs, and return what replays the block on them; None if it cannot be captured."""
        for buffer, tensor in zip(stage.inputs, inputs, strict=True):
            buffer.copy_(tensor)
        # A capture holds the weights' addresses, and `.to()` or an offload hook moves them.
        addresses = [weight.data_ptr() for weight in weights]
        if addresses == slot.addresses:
            slot.captures_in_a_row = 0
            return slot.replay
        if slot.captures_in_a_row == MOST_CAPTURES_IN_A_ROW:
            self._refuse(name, graph, "its weights move between calls, as under group offloading")
            return None
        operands, buffers = [*(weight.detach() for weight in weights), *stage.inputs], stage.outputs

        def work() -> None:
            for buffer, output in zip(buffers, graph.run(list(operands)), strict=True):
                buffer.copy_(output)

        try:
            slot.replay, slot.addresses = stage.pool.capture(work), addresses
        except RuntimeError as error:
            self._refuse(name, graph, f"capturing failed ({first_line(error)})")
            return None
        slot.captures_in_a_row += 1
        self._captures += 1
        return slot.replay

    def _refuse(self, name: str, graph: Graph, reason: str) -> None:
        if graph not in self._refused:
            self._refused.add(graph)
            (self._notify if self._always else self._note)(f"{name} runs compiled but without CUDA graphs: {reason}.")
