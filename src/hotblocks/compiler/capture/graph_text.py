"""A graph from Dynamo as text to hash, and as a pickle. Neither depends on the names in the code that it came from."""

from __future__ import annotations

import hashlib
import types
from typing import Any

import torch
from torch import Tensor, fx

from hotblocks import _torch
from hotblocks.compiler.snapshot.values import Fingerprinter
from hotblocks.compiler.snapshot.watch import Watch
from hotblocks.errors import CannotCompileError


def describe(module: fx.GraphModule) -> tuple[str, set[Any], set[str]]:
    """A graph's text, the Python functions that it calls, and the names of the methods that it calls."""
    fingerprinter = Fingerprinter(Watch())
    methods: set[str] = set()
    text = _text(module, fingerprinter, methods)
    if fingerprinter.foreign:
        raise CannotCompileError(f"it calls {fingerprinter.foreign[0]}, which Dynamo does not look into")
    return text, {each for each in fingerprinter.definitions if isinstance(each, types.FunctionType)}, methods


def _text(module: fx.GraphModule, fingerprinter: Fingerprinter, methods: set[str]) -> str:
    lines, positions = [], {node: at for at, node in enumerate(module.graph.nodes)}
    for node in positions:
        target = node.target if node.op == "call_method" else ""
        if node.op == "call_method":
            methods.add(node.target)
        elif node.op == "call_function":
            target = fingerprinter.spell(_torch.unwrap_numpy(node.target))
        elif node.op in ("get_attr", "call_module"):
            target = _attribute_text(getattr(module, node.target), fingerprinter, methods)
        arguments = fx.map_arg((node.args, node.kwargs), lambda other: b"node %d" % positions[other])
        lines.append(f"{node.op} {target} {fingerprinter.spell(_plain(arguments))}")
    return "\n".join(lines)


def _attribute_text(value: Any, fingerprinter: Fingerprinter, methods: set[str]) -> str:
    if isinstance(value, fx.GraphModule):  # as a branch of torch.cond is
        return f"({_text(value, fingerprinter, methods)})"
    if isinstance(value, Tensor):
        content = value.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data
        return f"{value.dtype}{value.device}{value.shape}{hashlib.sha256(content).hexdigest()}"
    return fingerprinter.spell(value)


def _plain(value: Any) -> Any:
    """The value, with Python's own lists and dicts in place of fx's."""
    if isinstance(value, dict):
        return {key: _plain(member) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_plain, value))
    return value


class PickledGraph:
    """A wrapper that unpickles as the same graph. fx's own pickle is source code, which it traces again."""

    def __init__(self, module: fx.GraphModule) -> None:
        self._module = module

    def __reduce__(self) -> tuple[Any, ...]:
        positions = {node: at for at, node in enumerate(self._module.graph.nodes)}
        nodes, attributes = [], {}

        def refer(node: fx.Node) -> Any:
            return _Result(positions[node])

        for node in positions:
            args, kwargs = fx.map_arg((node.args, node.kwargs), refer)
            nodes.append((node.op, node.target, args, dict(kwargs)))
            if node.op in ("get_attr", "call_module"):
                value = getattr(self._module, node.target)
                attributes[node.target] = PickledGraph(value) if isinstance(value, fx.GraphModule) else value
        return _unpickled, (nodes, attributes)


class _Result:
    """A reference to an earlier node, by its position."""

    def __init__(self, position: int) -> None:
        self.position = position


def _unpickled(nodes: list[tuple[Any, ...]], attributes: dict[str, Any]) -> fx.GraphModule:
    graph, made = fx.Graph(), list[fx.Node]()
    for op, target, *arguments in nodes:
        args, kwargs = fx.node.map_aggregate(arguments, lambda x: made[x.position] if isinstance(x, _Result) else x)
        made.append(graph.create_node(op, target, args, kwargs))
    return fx.GraphModule(attributes, graph)
