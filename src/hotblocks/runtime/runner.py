"""Stands in for one block's `forward`."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn

from hotblocks import _torch
from hotblocks.compiler import environment
from hotblocks.compiler.backends import resolve_backend
from hotblocks.compiler.block import Block
from hotblocks.compiler.call import Call, as_real
from hotblocks.compiler.graph import Graph
from hotblocks.compiler.rehearsal import Rehearsal
from hotblocks.compiler.request import Request
from hotblocks.errors import CannotCompileError, first_line
from hotblocks.runtime.churn import Churn
from hotblocks.runtime.forwards import StandIn, own_forward
from hotblocks.runtime.session import Session

_MOST_REMEMBERED_CALLS = 256


class Runner(StandIn):
    def __init__(self, module: nn.Module, name: str, symbolic: bool, session: Session) -> None:
        self.module, self.name, self.symbolic, self.session = module, name, symbolic, session
        self._block: Block | None = None
        self._graphs: dict[Hashable, Graph] = {}
        self._churn = Churn()
        self.place = 0  # where in the arena a streamed block's weights are, for this call
        session.not_called[name] = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Runner, (self.module, self.name, self.symbolic, self.session)

    @property
    def _forward(self) -> Any:
        return own_forward(self.module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # An outer torch.compile, export or transform cannot see into compiled code, so it gets the block's own.
        if torch.compiler.is_dynamo_compiling():
            return type(self.module).forward(self.module, *args, **kwargs)
        if _torch.is_being_traced():
            self.session.note("Blocks ran their own code while another tool was tracing or transforming the model.")
            return self._forward(*args, **kwargs)
        self.session.not_called.pop(self.name, None)
        rehearsal = None
        try:
            block, weights = self._current_block()
            call = Call(*self._with_tensor_timestep(args, kwargs, block.device))
            if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (*weights, *call.tensors)):
                raise CannotCompileError("gradients are on, and only inference is compiled. Use torch.no_grad()")
            device = block.device or (call.tensors[0].device if call.tensors else torch.device("cpu"))
            signature = (call.form, call.shapes, call.scalars, environment.settings(device.type))
            graph = self._graphs.get(signature)
            if graph is None:
                rehearsal = Rehearsal(block, call, device)
                graph = self._find_graph(block, call, device, rehearsal)
                if len(self._graphs) == _MOST_REMEMBERED_CALLS:
                    self._graphs.clear()
                self._graphs[signature] = graph
        except CannotCompileError as error:
            self.session.fall_back(self.name, type(self.module).__name__, str(error), error.__cause__)
        else:
            return self._run(graph, weights, call, device)
        # A block with side effects must not run twice.
        return rehearsal.result if rehearsal and rehearsal.happened else self._forward(*args, **kwargs)

    def _current_block(self) -> tuple[Block, list[Tensor]]:
        block = self._block
        weights = block.current_weights() if block else None
        if block is None or weights is None:
            try:
                block = Block(self.module)
            except Exception as error:  # reading attributes runs their owners' code
                raise CannotCompileError(f"its attributes could not be read ({first_line(error)})") from error
            if self._block:
                self._churn.count_change(self._block, block)
            self._graphs, self._block = {}, block
            weights = block.weights()
        self._churn.count_call()
        if block.obstacle:
            raise CannotCompileError(block.obstacle)
        return block, weights

    def _find_graph(self, block: Block, call: Call, device: torch.device, rehearsal: Rehearsal) -> Graph:
        session = self.session
        backend = resolve_backend(session.options.backend, device)
        mode, why_not_now = session.compile_mode, self._churn.why_not_compile()
        return session.library.graph_for(
            Request(self.name, block, call, device, self.symbolic, backend, mode, rehearsal, why_not_now)
        )

    def _run(self, graph: Graph, weights: list[Tensor], call: Call, device: torch.device) -> Any:
        weights = list(map(as_real, weights))
        if self.session.uses_cuda_graphs(device):
            return graph.result(
                self.session.cuda_graphs.run(self.name, self.place, graph, weights, call.inputs(), device)
            )
        return graph.result(graph.run([*weights, *call.inputs()]))

    @functools.cached_property
    def _timestep_position(self) -> int | None:
        """Where `timestep` is among the parameters, if the model declares that it may be a tensor or an int."""
        for position, parameter in enumerate(self.__signature__.parameters.values()):
            if parameter.name == "timestep" and all(kind in str(parameter.annotation) for kind in ("Tensor", "int")):
                return position
        return None

    def _with_tensor_timestep(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], device: torch.device | None
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """An int would be compiled in, costing a graph a step, and a tensor on the host would rule out CUDA graphs."""
        position = self._timestep_position
        if position is None:
            return args, kwargs
        timestep = args[position] if position < len(args) else kwargs.get("timestep")
        if type(timestep) is not int and not (isinstance(timestep, Tensor) and timestep.ndim == 0):
            return args, kwargs
        timestep = torch.as_tensor(timestep, device=device)
        if position < len(args):
            return (*args[:position], timestep, *args[position + 1 :]), kwargs
        return args, {**kwargs, "timestep": timestep}
