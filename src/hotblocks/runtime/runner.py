"""Stands in for one block's `forward`."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from hotblocks import _torch, attention
from hotblocks.adapters import Adaptation
from hotblocks.compiler import environment
from hotblocks.compiler.backends import resolve_backend
from hotblocks.compiler.block import Block
from hotblocks.compiler.build import stage
from hotblocks.compiler.call import Call, as_real
from hotblocks.compiler.captured_graph import CapturedGraph
from hotblocks.compiler.graph import Graph
from hotblocks.compiler.rehearsal import BlockRehearsal, Rehearsal
from hotblocks.compiler.request import Request
from hotblocks.compiler.tracing import Traceable
from hotblocks.errors import CannotCompileError, HotblocksError, NeedsCaptureError, NeedsFixedNumbersError, first_line
from hotblocks.runtime.arguments import Rewording
from hotblocks.runtime.captures import Captures, foreign_mode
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
_ANY_KERNEL = contextlib.nullcontext()


class _Snapshot(NamedTuple):
    block: Block
    adaptation: Adaptation
    attention_kernel: SDPBackend | None


class Runner(StandIn):
    """Runs a block in the first of three ways that is sure to be right.

    1. Library code that holds plain values: its graph is looked up with no tracing.
    2. Anything else: Dynamo captures it in this process, and the captured graph is looked up by its hash.
    3. What Dynamo cannot take, or no back end can compile: eager, and reported.
    """

    # Kept out of `__dict__`, which a hook's `functools.update_wrapper` copies, and a copy of the model then copies too.
    __slots__ = ("_captured_graphs", "_captures", "_engines", "_graphs", "_repeats", "_snapshot")

    def __init__(self, module: nn.Module, name: str, symbolic: bool, session: Session) -> None:
        # TensorRT needs to know how large a size can get, which only a bundle does.
        symbolic = symbolic and session.options.backend != "tensorrt"
        self.module, self.name, self.symbolic, self.session = module, name, symbolic, session
        self.place = 0  # where in the arena a streamed block's weights are, for this call
        self._reword = Rewording(module)
        self._snapshot: _Snapshot | None = None
        self._graphs: dict[Hashable, Graph] = {}
        self._repeats = Repeats()
        self._captures = Captures(name, symbolic, session.captures)
        self._captured_graphs: dict[Hashable, Graph] = {}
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
            with _held_to(attention.torch_kernel_of(self.module)):
                return self._trainer(args, kwargs)
        kwargs, lora_scale = self._reword.without_lora_scale(kwargs)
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
        try:
            snapshot, weights = self._current_block()
        except CannotCompileError as error:
            self.session.fall_back(self.name, type(self.module).__name__, str(error), error.__cause__)
            return own_forward(self.module)(*args, **kwargs)
        if foreign := snapshot.block.foreign or self.session.impure.get(type(self.module)) or foreign_mode():
            return self._call_foreign(snapshot.block, foreign, args, kwargs)
        return self._call_library(snapshot, weights, args, kwargs)

    def _call_library(
        self, snapshot: _Snapshot, weights: list[Tensor], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        block, rehearsal = snapshot.block, None
        by_position, by_name = self._reword(args, kwargs, is_library_code=True)
        try:
            with snapshot.adaptation.filled(), _held_to(snapshot.attention_kernel):
                if repeat := self._repeats.find(by_position, by_name):
                    return self._run(block, weights, *repeat)
                call, device = self._read_call(block, by_position, by_name)
                if (graph := self._graphs.get(_signature(block, call, device))) is None:
                    rehearsal = BlockRehearsal(block, call, device)
                    graph, call = self._find_graph(block, call, device, rehearsal, self._churn.why_not_compile())
                    _remember(self._graphs, _signature(block, call, device), graph)
                self._repeats.add(call, graph, device)
                return self._run(block, weights, graph, call.inputs(), device)
        except NeedsCaptureError as error:
            self.session.impure[type(self.module)] = str(error)
            if not (rehearsal and rehearsal.happened):
                return self._call_foreign(block, str(error), args, kwargs)
        except CannotCompileError as error:
            self.session.fall_back(self.name, type(self.module).__name__, str(error), error.__cause__)
        # A block with side effects must not run twice.
        return rehearsal.result if rehearsal and rehearsal.happened else own_forward(self.module)(*args, **kwargs)

    def _call_foreign(self, block: Block, foreign: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        by_position, by_name = self._reword(args, kwargs, is_library_code=False)
        try:
            with _held_to(attention.torch_kernel_of(self.module)):
                capture = self._captures.find(block, foreign, by_position, by_name)
                self.session.note(f"{type(self.module).__name__} is traced in each process, since it has {foreign}.")
                return capture.call(block, by_position, by_name, self._run_captured)
        except CannotCompileError as error:
            failure = error
        return self.session.run_eager(self.name, self.module, failure, args, kwargs)

    def _run_captured(self, captured: CapturedGraph, inputs: dict[str, Any]) -> tuple[Any, bool]:
        call, device = self._read_call(captured, tuple(inputs.values()), {}, list(inputs))
        if (graph := self._captured_graphs.get(_signature(captured, call, device))) is None:
            rehearsal = Rehearsal(captured, call, device)
            try:
                graph, call = self._find_graph(captured, call, device, rehearsal, self._captures.why_not_compile())
            except CannotCompileError as error:
                if not rehearsal.happened:
                    raise
                self.session.fall_back(self.name, type(self.module).__name__, str(error), error.__cause__)
                return rehearsal.result, False
            _remember(self._captured_graphs, _signature(captured, call, device), graph)
        with stage("its graph"):  # The block's own code may catch this error, and nothing has happened yet.
            return self._run(captured, captured.weights(), graph, call.inputs(), device), True

    def _current_block(self) -> tuple[_Snapshot, list[Tensor]]:
        snapshot = old = self._snapshot
        weights = old.block.current_weights() if old and not old.adaptation.changed() else None
        if snapshot is None or weights is None:
            try:
                adaptation = self.session.families.adapt(self.module, self.session.keeps_adapters_padded)
                block = Block(self.module, adaptation.substitutes)
                snapshot = _Snapshot(block, adaptation, attention.torch_kernel_of(self.module))
            except Exception as error:  # reading attributes runs their owners' code
                raise CannotCompileError(f"its attributes could not be read ({first_line(error)})") from error
            if old:
                self._churn.count_change(old.block, block)
                if self.session.pager and (complaint := self.session.pager.outgrown()):
                    self.session.notify(complaint)
            self._graphs, self._repeats, self._snapshot = {}, Repeats(), snapshot
            weights = block.weights()
        self._churn.count_call()
        if snapshot.block.obstacle:
            raise CannotCompileError(snapshot.block.obstacle)
        return snapshot, weights

    def _read_call(
        self, block: Traceable, args: tuple[Any, ...], kwargs: dict[str, Any], names: Sequence[str] = ()
    ) -> tuple[Call, torch.device]:
        frees_numbers = self.symbolic and block.key not in self.session.fixed_numbers
        call = Call(args, kwargs, frees_numbers=frees_numbers, names=names)
        return call, block.device or (call.tensors[0].device if call.tensors else torch.device("cpu"))

    def _find_graph(
        self, block: Traceable, call: Call, device: torch.device, rehearsal: Rehearsal, why_not_now: str | None
    ) -> tuple[Graph, Call]:
        session = self.session
        options = resolve_backend(session.options.backend, device), session.compile_mode
        settings = environment.settings(device.type)
        try:
            request = Request(self.name, block, call, device, self.symbolic, *options, settings, rehearsal, why_not_now)
            return session.library.graph_for(request), call
        except NeedsFixedNumbersError:
            session.fixed_numbers.add(block.key)
            return self._find_graph(
                block, Call(call.args, call.kwargs, names=call.names), device, rehearsal, why_not_now
            )

    def _run(
        self, block: Traceable, weights: list[Tensor], graph: Graph, inputs: list[Tensor], device: torch.device
    ) -> Any:
        if graph.binder is not None:
            return graph.result(self._engines.run(graph.binder, block, weights, inputs))
        if block.has_complex_weights:
            weights = list(map(as_real, weights))
        if self.session.uses_cuda_graphs(device):
            graphs, is_hooked = self.session.cuda_graphs, any(_torch.hook_tables(self.module))
            return graph.result(graphs.run(self.name, self.place, graph, weights, inputs, is_hooked=is_hooked))
        return graph.result(graph.run(weights + inputs))


def _signature(block: Traceable, call: Call, device: torch.device) -> Hashable:
    return block.key, block.code.digest, call.form, call.shapes, call.scalars, environment.settings(device.type)


def _remember(graphs: dict[Hashable, Graph], signature: Hashable, graph: Graph) -> None:
    if len(graphs) == _MOST_REMEMBERED_CALLS:
        graphs.clear()
    graphs[signature] = graph


def _held_to(kernel: SDPBackend | None) -> contextlib.AbstractContextManager[Any]:
    """diffusers selects its `_native_*` back ends with `sdpa_kernel`, of which a graph keeps no trace.

    So that is entered round the whole block, and holds while the graph is built and while it runs.
    """
    return _ANY_KERNEL if kernel is None else sdpa_kernel(kernel)
