"""Stands in for one block's `forward`."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn

from hotblocks import _torch
from hotblocks.adapters import Adaptation
from hotblocks.compiler import environment
from hotblocks.compiler.backends import resolve_backend
from hotblocks.compiler.block import Block
from hotblocks.compiler.call import Call, as_real
from hotblocks.compiler.graph import Graph
from hotblocks.compiler.rehearsal import Rehearsal
from hotblocks.compiler.request import Request
from hotblocks.errors import CannotCompileError, HotblocksError, NeedsFixedNumbersError, first_line
from hotblocks.runtime.arguments import Rewording
from hotblocks.runtime.churn import Churn
from hotblocks.runtime.engines import Engines
from hotblocks.runtime.forwards import StandIn, own_forward
from hotblocks.runtime.repeats import Repeats
from hotblocks.runtime.session import Session
from hotblocks.runtime.training import (
    EAGER_UNDER_A_MODE,
    NO_TRAINING_IN_A_BUDGET,
    CutTrainer,
    Trainer,
    needs_gradients,
    trainer_for,
)

_MOST_REMEMBERED_CALLS = 256


class Runner(StandIn):
    def __init__(self, module: nn.Module, name: str, symbolic: bool, session: Session) -> None:
        # TensorRT needs to know how large a size can get, which only a bundle does.
        symbolic = symbolic and session.options.backend != "tensorrt"
        self.module, self.name, self.symbolic, self.session = module, name, symbolic, session
        self.place = 0  # where in the arena a streamed block's weights are, for this call
        self._reword = Rewording(module)
        self._snapshot: tuple[Block, Adaptation] | None = None
        self._graphs: dict[Hashable, Graph] = {}
        self._repeats = Repeats()
        self._engines = Engines(session)
        self._churn = Churn()
        self._installation = session.installation
        session.not_called[name] = None
        session.families.add(module)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.module, self.name, self.symbolic, self.session)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # An outer torch.compile, export or transform cannot see into compiled code, so it gets the block's own.
        if torch.compiler.is_dynamo_compiling():
            return type(self.module).forward(self.module, *args, **kwargs)
        if _torch.is_being_traced():
            if self.module.training and needs_gradients(self.module, args, kwargs):
                self.session.notify(EAGER_UNDER_A_MODE)
            self.session.note("Blocks ran their own code while another tool was tracing or transforming the model.")
            return own_forward(self.module)(*args, **kwargs)
        if self._installation is not self.session.installation:  # A wrapper, as accelerate adds, has kept this runner.
            return own_forward(self.module)(*args, **kwargs)
        self.session.not_called.pop(self.name, None)
        if needs_gradients(self.module, args, kwargs):
            if self.module.training and self.session.options.memory not in (None, "auto"):
                raise HotblocksError(NO_TRAINING_IN_A_BUDGET)
            return self._trainer(args, kwargs)
        args, kwargs, lora_scale = self._reword(args, kwargs)
        if lora_scale is None:
            return self._call(args, kwargs)
        from diffusers.utils import scale_lora_layers, unscale_lora_layers

        scale_lora_layers(self.module, lora_scale)
        try:
            return self._call(args, kwargs)
        finally:
            unscale_lora_layers(self.module, lora_scale)

    @functools.cached_property
    def _trainer(self) -> Trainer | CutTrainer:
        return trainer_for(self.module, self.name, self.session)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        rehearsal = None
        try:
            block, adaptation, weights = self._current_block()
            with adaptation.filled():
                if repeat := self._repeats.find(args, kwargs):
                    return self._run(block, weights, *repeat)
                call = Call(args, kwargs, frees_numbers=self.symbolic and block.key not in self.session.fixed_numbers)
                device = block.device or (call.tensors[0].device if call.tensors else torch.device("cpu"))
                graph = self._graphs.get(_signature(call, device))
                if graph is None:
                    rehearsal = Rehearsal(block, call, device)
                    graph, call = self._find_graph(block, call, device, rehearsal)
                    if len(self._graphs) == _MOST_REMEMBERED_CALLS:
                        self._graphs.clear()
                    self._graphs[_signature(call, device)] = graph
                self._repeats.add(call, graph, device)
                return self._run(block, weights, graph, call.inputs(), device)
        except CannotCompileError as error:
            self.session.fall_back(self.name, type(self.module).__name__, str(error), error.__cause__)
        # A block with side effects must not run twice.
        return rehearsal.result if rehearsal and rehearsal.happened else own_forward(self.module)(*args, **kwargs)

    def _current_block(self) -> tuple[Block, Adaptation, list[Tensor]]:
        old = self._snapshot
        weights = old[0].current_weights() if old and not old[1].changed() else None
        if old and weights is not None:
            block, adaptation = old
        else:
            try:
                adaptation = self.session.families.adapt(self.module)
                block = Block(self.module, adaptation.substitutes)
            except Exception as error:  # reading attributes runs their owners' code
                raise CannotCompileError(f"its attributes could not be read ({first_line(error)})") from error
            if old:
                self._churn.count_change(old[0], block)
                if self.session.pager and (complaint := self.session.pager.outgrown()):
                    self.session.notify(complaint)
            self._graphs, self._repeats, self._snapshot = {}, Repeats(), (block, adaptation)
            weights = block.weights()
        self._churn.count_call()
        if block.obstacle:
            raise CannotCompileError(block.obstacle)
        return block, adaptation, weights

    def _find_graph(self, block: Block, call: Call, device: torch.device, rehearsal: Rehearsal) -> tuple[Graph, Call]:
        session = self.session
        backend = resolve_backend(session.options.backend, device)
        mode, why_not_now = session.compile_mode, self._churn.why_not_compile()
        try:
            request = Request(self.name, block, call, device, self.symbolic, backend, mode, rehearsal, why_not_now)
            return session.library.graph_for(request), call
        except NeedsFixedNumbersError:
            session.fixed_numbers.add(block.key)
            return self._find_graph(block, Call(call.args, call.kwargs), device, rehearsal)

    def _run(
        self, block: Block, weights: list[Tensor], graph: Graph, inputs: list[Tensor], device: torch.device
    ) -> Any:
        if graph.binder is not None:
            return graph.result(self._engines.run(graph.binder, block, weights, inputs))
        if block.has_complex_weights:
            weights = list(map(as_real, weights))
        if self.session.uses_cuda_graphs(device):
            return graph.result(self.session.cuda_graphs.run(self.name, self.place, graph, weights, inputs, device))
        return graph.result(graph.run(weights + inputs))


def _signature(call: Call, device: torch.device) -> Hashable:
    return call.form, call.shapes, call.scalars, environment.settings(device.type)
