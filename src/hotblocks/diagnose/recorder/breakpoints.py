"""Makes breakpoints in dumped files work.

Generated Python that runs keeps its bytecode, and only learns the dump's name and line numbers. A graph that was turned
into kernels never runs as Python, so while a debugger has a breakpoint in its dump, that is run in their place.
"""

from __future__ import annotations

import ast
import bdb
import linecache
import os
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import fx

from hotblocks.garbage import collector_paused


def point_kernels_at(module: ModuleType, file: Path, header_lines: int) -> None:
    """Give the functions of Inductor's generated module the file name and line numbers of their dump."""
    for value in list(vars(module).values()):
        function = getattr(value, "__func__", value)
        if isinstance(function, FunctionType) and (code := function.__code__).co_filename == module.__file__:
            function.__code__ = code.replace(co_filename=str(file), co_firstlineno=code.co_firstlineno + header_lines)


class NewGraphs:
    """Finds the GraphModules that a back end has made, by the class that each one has to itself."""

    def __init__(self) -> None:
        self._seen: weakref.WeakSet[type] = weakref.WeakSet()

    def take(self) -> list[FunctionType]:
        """The `forward` of each GraphModule that was made since the last call."""
        new = [kind for kind in _subclasses(fx.GraphModule) if kind not in self._seen]
        self._seen.update(new)
        forwards = [vars(kind).get("forward") for kind in new]
        return [forward for forward in forwards if forward and forward.__code__.co_name == "forward"]


def _subclasses(kind: type[object]) -> Iterator[type]:
    for subclass in kind.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


# The many nodes of a graph's syntax tree would set the collector off for nothing.
@collector_paused()
def point_graphs_at(forwards: list[FunctionType], dumps: dict[Path, str]) -> None:
    """Give each running graph the file name and line numbers of its dump.

    A dump has comments, and may take its arguments otherwise, so lines are matched by the value that each assigns.
    """
    shown = {}
    for file, text in dumps.items() if forwards else ():
        for definition in _forwards(ast.parse(text).body):
            shown[tuple(_operations(definition))] = file, definition
    for forward in forwards:
        module = ast.parse("".join(linecache.getlines(forward.__code__.co_filename)))
        for running in _forwards(module.body):
            if match := shown.get(tuple(_operations(running))):
                _take_lines(running, match[1])
                code = _code_of_forward(compile(module, match[0], "exec", dont_inherit=True))
                if code.co_code == forward.__code__.co_code:
                    forward.__code__ = code


def _forwards(body: list[ast.stmt]) -> Iterator[ast.FunctionDef]:
    for statement in body:
        if isinstance(statement, ast.ClassDef):
            yield from _forwards(statement.body)
        elif isinstance(statement, ast.FunctionDef) and statement.name == "forward":
            yield statement


def _assigned(statement: ast.stmt) -> str | None:
    match statement:
        case ast.Return():
            return "return"
        case ast.Assign(value=ast.Constant(value=None)):
            return None
        case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
            return name
    return None


def _operations(definition: ast.FunctionDef) -> Iterator[str]:
    for statement in definition.body:
        match statement:
            case ast.Assign(value=ast.Call(func=ast.Name(id="iter" | "next"))):
                pass  # unpacks a list of arguments
            case _ if name := _assigned(statement):
                yield name


def _take_lines(running: ast.FunctionDef, shown: ast.FunctionDef) -> None:
    lines = {_assigned(statement): statement.lineno for statement in shown.body}
    lines.pop(None, None)
    line = running.lineno = shown.lineno
    running.end_lineno = shown.end_lineno
    for statement in running.body:
        line = lines.get(_assigned(statement), line)
        for node in ast.walk(statement):
            if hasattr(node, "lineno"):
                # The columns would be those of the other text, and tracebacks would underline the wrong words.
                vars(node).update(lineno=line, end_lineno=line, col_offset=-1, end_col_offset=-1)


def _code_of_forward(code: CodeType) -> CodeType:
    while code.co_name != "forward":
        code = next(constant for constant in code.co_consts if isinstance(constant, CodeType))
    return code


class DumpedGraph:
    """What it takes to run a graph's dump. The graph itself is not kept: its fake tensors refer to the real ones."""

    def __init__(self, graph: fx.GraphModule) -> None:
        self._globals = graph.graph.python_code("self").globals
        used = {
            str(node.target).partition(".")[0] for node in graph.graph.nodes if node.op in ("get_attr", "call_module")
        }
        self._self = SimpleNamespace(**{name: getattr(graph, name) for name in used})

    def function(self, file: Path) -> Callable[..., Any]:
        code = _code_of_forward(compile(file.read_bytes(), file, "exec", dont_inherit=True))
        return FunctionType(code, dict(self._globals)).__get__(self._self)


def has_breakpoint(file: Path) -> bool:
    """Whether pdb has a breakpoint in the file."""
    name = os.path.normcase(file)
    return any(os.path.realpath(where) == os.path.realpath(name) for where, _ in bdb.Breakpoint.bplist)


def detour(
    slots: dict[str, Any], name: str, file: Path, dumped: Callable[[], Callable[..., Any]]
) -> Callable[[], None]:
    """Make `slots[name]` run what `dumped` makes whenever pdb has a breakpoint in `file`. Returns the undo."""
    if (compiled := slots.get(name)) is None:
        return lambda: None

    @torch.compiler.disable
    def choose(*args: Any) -> Any:
        return (dumped() if has_breakpoint(file) else compiled)(*args)

    def undo() -> None:
        if slots.get(name) is choose:
            slots[name] = compiled

    slots[name] = choose
    return undo
