"""Blocks with foreign code in them, as Dynamo captures them in this process.

Dynamo gives three things: guards on what the code read, a graph of what it does with tensors, and bytecode that calls
the graph and then repeats the code's side effects. The graph is pure, so it is compiled and stored like any block.
"""

from __future__ import annotations

import contextvars
import functools
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from hotblocks import _torch
from hotblocks.compiler.build import stage
from hotblocks.compiler.capture.captured_graph import PureGraph, RunGraph
from hotblocks.compiler.reasons import why_failed
from hotblocks.compiler.snapshot.block import BlockSnapshot
from hotblocks.compiler.snapshot.code import read_code
from hotblocks.compiler.snapshot.provenance import is_library, package_of
from hotblocks.compiler.snapshot.watch import Watch
from hotblocks.compiler.worker import other_threads_are_at_work
from hotblocks.errors import CannotCompileError, is_out_of_memory

_RUN_GRAPH: contextvars.ContextVar[Callable[[tuple[Any, ...]], Sequence[Any]]] = contextvars.ContextVar("run_graph")


def _forward(forward: Callable[..., Any], self: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return forward(self, *args, **kwargs)


def _arguments(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return {"forward": type(module).forward, "self": module, "args": args, "kwargs": kwargs}


class Capture:
    """Dynamo's trace of one path through a block's code. It serves every block and call that pass its guards."""

    def __init__(self, block: BlockSnapshot, args: tuple[Any, ...], kwargs: dict[str, Any], *, symbolic: bool) -> None:
        try:
            arguments, is_alone = _arguments(block.module, args, kwargs), not other_threads_are_at_work()
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Dynamo ")  # advice for callers of torch.compile
                captured = _torch.dynamo_capture(_forward, arguments, symbolic=symbolic, is_alone=is_alone)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            raise CannotCompileError(f"Dynamo cannot take it as one graph: {why_failed(error)}") from error
        if captured.uses_python_random:
            raise CannotCompileError("it draws from Python's random generator. Draw outside the block")
        self._structure, self._applies = block.structure, captured.applies
        self._function = captured.bind(lambda *inputs: _RUN_GRAPH.get()(inputs))
        with _torch.without_function_modes(), stage("reading Dynamo's graph"):
            self._graph = None if captured.graph is None else PureGraph(captured.graph, captured.inputs, block)
            self._watches = _watch_definitions(captured) + ([self._graph.code.watch] if self._graph else [])

    def check_can_train(self) -> None:
        if self._graph and self._graph.keeps_part_of_its_gradient:
            raise CannotCompileError("it keeps a tensor that its result is computed from, whose gradient would be lost")

    def serves(self, block: BlockSnapshot, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        return (
            block.structure == self._structure
            and self._applies(_arguments(block.module, args, kwargs))
            and not any(watch.changed() for watch in self._watches)
        )

    def call(self, block: BlockSnapshot, args: tuple[Any, ...], kwargs: dict[str, Any], run: RunGraph) -> Any:
        """Runs the graph with `run`, and then the side effects. So if `run` raises, nothing has happened."""

        def run_graph(inputs: tuple[Any, ...]) -> Sequence[Any]:
            assert self._graph is not None
            with _torch.without_function_modes():  # whose work is in the graph already
                return self._graph.run(block, (args, kwargs), inputs, run)

        token = _RUN_GRAPH.set(run_graph)
        try:
            return self._function(**_arguments(block.module, args, kwargs))
        finally:
            _RUN_GRAPH.reset(token)


def _watch_definitions(captured: _torch.DynamoCapture) -> list[Watch]:
    """Watches for what Dynamo's guards miss: a replaced method or torch function, or a name that appears."""
    texts = (text for code in captured.inlined for text in (*code.co_names, *code.co_consts))
    names = frozenset(text for text in texts if isinstance(text, str))
    if "move_to_end" in names:
        raise CannotCompileError("Dynamo would drop its call of `move_to_end`. Do that outside the block")
    files = {code.co_filename for code in captured.inlined}
    homes = [each for each in list(sys.modules.values()) if getattr(each, "__dict__", {}).get("__file__") in files]
    absent = Watch()
    for each in {*captured.definitions, *homes, sys.modules["__main__"]}:
        if hasattr(type(each), "cache_info"):
            if not is_library(package_of(each.__wrapped__)):
                raise CannotCompileError(
                    f"Dynamo would ignore the cache of {each.__name__}. Call that outside the block"
                )
        elif not isinstance(each, type) and not is_library(package_of(each)):
            absent.add_measure(functools.partial(_present, names), vars(each))
    if names & {"environ", "environb"}:  # It has no guards at all for what Python's own functions read.
        absent.add_measure(dict, vars(os.environ)["_data"])
    classes = frozenset(each for each in captured.definitions if isinstance(each, type))
    return [absent, read_code(classes, names).watch]


def _present(names: frozenset[str], table: dict[str, Any]) -> set[str]:
    return table.keys() & names
