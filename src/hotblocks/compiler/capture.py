"""Blocks with foreign code in them, as Dynamo captures them in this process.

Dynamo gives three things: guards on what the code read, a graph of what it does with tensors, and bytecode that calls
the graph and then repeats the code's side effects. The graph is pure, so it is compiled and stored like any block.
"""

from __future__ import annotations

import contextvars
import functools
import os
import sys
import types
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from hotblocks import _torch
from hotblocks.compiler.block import Block, is_plain
from hotblocks.compiler.build import stage
from hotblocks.compiler.code import Code, read_code
from hotblocks.compiler.graph_text import PickledGraph, describe
from hotblocks.compiler.provenance import is_library, package_of
from hotblocks.compiler.reasons import why_failed
from hotblocks.compiler.values import digest
from hotblocks.compiler.watch import Watch
from hotblocks.errors import CannotCompileError, is_out_of_memory

# Takes a captured graph with its weights, and its other inputs by name. Returns its outputs.
RunGraph = Callable[["CapturedGraph", dict[str, Any]], Sequence[Any]]
_RUN_GRAPH: contextvars.ContextVar[Callable[[tuple[Any, ...]], Sequence[Any]]] = contextvars.ContextVar("run_graph")


def _forward(forward: Callable[..., Any], self: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return forward(self, *args, **kwargs)


def _arguments(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return {"forward": type(module).forward, "self": module, "args": args, "kwargs": kwargs}


class Capture:
    """One way through a block's code. It serves every block and call that pass its guards."""

    def __init__(self, block: Block, args: tuple[Any, ...], kwargs: dict[str, Any], *, symbolic: bool) -> None:
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Dynamo ")  # advice for callers of torch.compile
                captured = _torch.dynamo_capture(_forward, _arguments(block.module, args, kwargs), symbolic=symbolic)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            raise CannotCompileError(f"Dynamo cannot take it as one graph: {why_failed(error)}") from error
        if captured.uses_python_random:
            raise CannotCompileError("it draws from Python's random generator. Draw outside the block")
        self._structure, self._applies = block.structure, captured.applies
        self._function = captured.bind(lambda *inputs: _RUN_GRAPH.get()(inputs))
        with _torch.without_function_modes(), stage("reading Dynamo's graph"):
            self._graph = None if captured.graph is None else _PureGraph(captured.graph, captured.inputs, block)
            self._watches = _watch_definitions(captured) + ([self._graph.code.watch] if self._graph else [])

    def serves(self, block: Block, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        return (
            block.structure == self._structure
            and self._applies(_arguments(block.module, args, kwargs))
            and not any(watch.changed() for watch in self._watches)
        )

    def call(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], run: RunGraph) -> Any:
        """Side effects come after the graph, so if `run` raises, nothing has happened."""

        def run_graph(inputs: tuple[Any, ...]) -> Sequence[Any]:
            assert self._graph is not None
            with _torch.without_function_modes():  # whose work is in the graph already
                return run(*self._graph.split(module, inputs))

        token = _RUN_GRAPH.set(run_graph)
        try:
            return self._function(**_arguments(module, args, kwargs))
        finally:
            _RUN_GRAPH.reset(token)


def _watch_definitions(captured: _torch.DynamoCapture) -> list[Watch]:
    """Dynamo's guards trust methods and torch's functions to stay as they are, and a name that is absent to stay so."""
    texts = (text for code in captured.inlined for text in (*code.co_names, *code.co_consts))
    names = frozenset(text for text in texts if isinstance(text, str))
    files = {code.co_filename for code in captured.inlined}
    homes = [each for each in list(sys.modules.values()) if getattr(each, "__dict__", {}).get("__file__") in files]
    absent = Watch()
    for each in {*captured.definitions, *homes, sys.modules["__main__"]}:
        if hasattr(type(each), "cache_info"):
            _check_cache_can_be_ignored(each.__wrapped__)
        elif not isinstance(each, type) and not is_library(package_of(each)):
            absent.add_measure(functools.partial(_present, names), vars(each))
    if names & {"environ", "environb"}:  # It has no guards at all for what Python's own functions read.
        absent.add_measure(dict, vars(os.environ)["_data"])
    classes = frozenset(each for each in captured.definitions if isinstance(each, type))
    return [absent, read_code(classes, names).watch]


def _present(names: frozenset[str], table: dict[str, Any]) -> set[str]:
    return table.keys() & names


def _check_cache_can_be_ignored(function: Any) -> None:
    """Dynamo traces through `functools.cache`, whose stored result may be of a time when a variable was otherwise."""
    if isinstance(function, types.FunctionType) and not is_library(package_of(function)):
        for name in function.__code__.co_names:
            value = function.__globals__.get(name, types)
            if not callable(value) and not isinstance(value, types.ModuleType):
                raise CannotCompileError(
                    f"it calls {function.__name__}, whose cached result depends on the global {name}. Pass that to it"
                )


class CapturedGraph:
    """A graph from Dynamo with one block's weights. The compiler takes it in place of that block."""

    substitutes: Mapping[str, nn.Module] = types.MappingProxyType({})

    def __init__(self, module: nn.Module, graph: fx.GraphModule, key: str, code: Code, weights: list[Tensor]) -> None:
        self.module, self.graph, self.key, self.code, self._weights = module, graph, key, code, weights
        self.device = weights[0].device if weights else None
        self.has_complex_weights = any(map(Tensor.is_complex, weights))
        self.attributes: dict[str, str] = {}

    def weights(self) -> list[Tensor]:
        return self._weights

    def compute(self, weights: Sequence[Tensor], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.graph.forward(*weights, *kwargs.values())

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (type(self.module).__name__, PickledGraph(self.graph), self._weights)


def _unpickled(kind: str, graph: fx.GraphModule, weights: list[Tensor]) -> CapturedGraph:
    return CapturedGraph(type(kind, (nn.Module,), {})(), graph, *_fingerprint(graph, weights), weights)


class _PureGraph:
    """Dynamo's graph as the compiler wants it: weights first, sizes read from tensors, and LoRA scales as inputs."""

    def __init__(self, captured: fx.GraphModule, inputs: list[Any], block: Block) -> None:
        nodes = captured.graph.find_nodes(op="placeholder")
        owned = set(map(id, block.weights()))
        self._weights: list[int] = []
        self._inputs: dict[str, int] = {}
        sizes = _sizes_of(nodes)
        for at, (node, value) in enumerate(zip(nodes, inputs, strict=True)):
            example = _torch.example_of(node)
            if not isinstance(value, torch.SymInt | int) and not (isinstance(value, Tensor) and is_plain(value)):
                name, kind = _torch.source_of(node), type(value).__name__
                raise CannotCompileError(f"it computes with {name}, a {kind}, which a graph cannot take")
            if id(value) in owned and all(type(size) is int for size in example.shape):
                self._weights.append(at)
            elif isinstance(example, Tensor) or (node.users and str(example) not in sizes):
                self._inputs[_unused_name(_torch.source_of(node), self._inputs)] = at
        self._scales: dict[str, Tensor] = {}
        self._graph = fx.GraphModule(captured, self._copy(captured.graph, nodes, sizes))
        self._key, self.code = _fingerprint(self._graph, [inputs[at] for at in self._weights])

    def split(self, module: nn.Module, inputs: tuple[Any, ...]) -> tuple[CapturedGraph, dict[str, Any]]:
        graph = CapturedGraph(module, self._graph, self._key, self.code, [inputs[at] for at in self._weights])
        return graph, {name: inputs[at] for name, at in self._inputs.items()} | self._scales

    def _copy(self, old: fx.Graph, inputs: list[fx.Node], sizes: dict[str, tuple[fx.Node, str, int]]) -> fx.Graph:
        """The copy has none of Dynamo's notes, which hold fake tensors and the block itself."""
        new = fx.Graph()
        copies = {inputs[at]: new.placeholder(f"input_{at}") for at in (*self._weights, *self._inputs.values())}
        scales = {node: new.placeholder(f"scale_{at}") for at, node in enumerate(filter(_applies_a_scale, old.nodes))}
        for node in old.nodes:
            if node.op != "placeholder":
                args, kwargs = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
                if node in scales:
                    scale = torch.tensor(args[1], dtype=torch.float32, device=_torch.example_of(node).device)
                    self._scales[f"LoRA scale {len(self._scales)}"], args = scale, (args[0], scales[node])
                copies[node] = new.create_node(node.op, node.target, args, kwargs, name=node.name)
            elif node not in copies and node.users:
                tensor, method, axis = sizes[str(_torch.example_of(node))]
                copies[node] = new.call_method(method, (copies[tensor], axis))
        return new


def _sizes_of(inputs: list[fx.Node]) -> dict[str, tuple[fx.Node, str, int]]:
    """Where each symbol can be read from. Dynamo passes every size as an input of its own."""
    return {
        str(size): (node, method, axis)
        for method in ("stride", "size")
        for node in reversed(inputs)
        if isinstance(example := _torch.example_of(node), Tensor) and example.layout == torch.strided
        for axis, size in enumerate(getattr(example, method)())
    }


def _applies_a_scale(node: fx.Node) -> bool:
    """Whether this is where one of peft's layers multiplies by its scale. Compiled in, each would cost a graph."""
    layers = [kind for _, kind in node.meta.get("nn_module_stack", {}).values()]
    return (
        getattr(node.target, "__name__", "") == "mul"
        and len(node.args) == 2
        and type(node.args[1]) in (int, float)
        and getattr(_torch.example_of(node), "dtype", None) in (torch.float32, torch.float16, torch.bfloat16)
        and _torch.example_of(node).ndim > 0
        and getattr(layers[-1] if layers else None, "__module__", "").startswith(("peft.", "hotblocks."))
    )


def _unused_name(name: str, taken: Mapping[str, Any]) -> str:
    return name if name not in taken else f"{name} ({len(taken)})"


def _fingerprint(graph: fx.GraphModule, weights: list[Tensor]) -> tuple[str, Code]:
    """The graph's hash, and the code that it calls. That has to be a library's, since Dynamo has not looked into it."""
    text, functions, methods = describe(graph)
    if any(getattr(function, "__module__", None) == "torch._numpy.random" for function in functions):
        raise CannotCompileError("it draws from numpy's random generator. Draw outside the block")
    code = read_code(frozenset(functions), frozenset(methods))
    if code.foreign:
        raise CannotCompileError(f"it calls {code.foreign}, which Dynamo does not look into. Call it by its own name")
    return digest([text, *(repr((each.dtype, each.device, each.shape, each.stride())) for each in weights)]), code
