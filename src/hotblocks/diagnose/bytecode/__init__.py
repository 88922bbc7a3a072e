"""Shows a code object as Python: a function that Dynamo rewrote, a resume function, or an ordinary one."""

from __future__ import annotations

import ast
import dis
import inspect
import types
from dataclasses import dataclass

from hotblocks.diagnose.bytecode.flow import Flow
from hotblocks.diagnose.bytecode.instructions import Unsupported, read
from hotblocks.diagnose.bytecode.operations import Machine
from hotblocks.diagnose.bytecode.scope import FunctionScope, identifier
from hotblocks.diagnose.bytecode.source import compile_quietly, nested_code, own_source
from hotblocks.diagnose.bytecode.tidy import tidy

__all__ = ["Rendering", "render"]

_KIND = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


@dataclass(frozen=True)
class Rendering:
    """A code object as text: Python source, or a disassembly with the reason for it."""

    text: str  # always valid Python; a disassembly is in comments
    is_python: bool
    why_not: str | None


def render(code: types.CodeType, *, name: str | None = None) -> Rendering:
    """The source of a function that does what `code` does, or else a marked disassembly. `name` renames the def.

    A function with free variables comes inside `def make_<name>(<those variables>)`.
    """
    name = identifier(name or code.co_name)
    try:
        text = own_source(code, name)
        if text is None or not _fits(text, code, name):
            text = ast.unparse(
                FunctionScope(code, frozenset()).enclose(_define(code, name, frozenset({name})), code)[0]
            )
            if not _fits(text, code, name):
                raise Unsupported("its Python form would be another kind of function")
        return Rendering(text + "\n", True, None)
    except Unsupported as error:
        return _disassembly(code, name, str(error))
    except Exception as error:  # bytecode of a shape that no compiler makes must not end the user's run
        return _disassembly(code, name, f"its bytecode was not understood ({type(error).__name__}: {error})")


def _define(code: types.CodeType, name: str, enclosing: frozenset[str]) -> ast.FunctionDef:
    if not code.co_flags & inspect.CO_OPTIMIZED:
        raise Unsupported("it is, or holds, the body of a class or module")
    scope = FunctionScope(code, enclosing)
    machine = Machine(scope, read(code), lambda inner, name: _define(inner, name, enclosing | scope.variables))
    return scope.definition(name, tidy(Flow(machine).statements()))


def _fits(text: str, code: types.CodeType, name: str) -> bool:
    """Whether the text compiles to a function of the same kind, with the same free variables."""
    shown = next(inner for inner in nested_code(compile_quietly(text)) if inner.co_name == name)
    return shown.co_freevars == code.co_freevars and shown.co_flags & _KIND == code.co_flags & _KIND


class _Brief:
    """Stands in for a constant whose repr could be huge, or run the user's code."""

    def __init__(self, constant: object) -> None:
        self.kind = type(constant).__name__

    def __repr__(self) -> str:
        return f"<{self.kind}>"


def _brief(constant: object) -> object:
    if type(constant) is tuple:
        return tuple(map(_brief, constant))
    plain = type(constant) in (str, bytes, bool, float, complex, types.NoneType, types.EllipsisType, types.CodeType)
    return constant if plain or (type(constant) is int and constant.bit_length() < 1000) else _Brief(constant)


def _disassembly(code: types.CodeType, name: str, why_not: str) -> Rendering:
    lines = [f"DISASSEMBLY of {name}. It cannot be shown as Python: {why_not}."]
    for part in (code, *nested_code(code)):
        lines += ["", f"{part.co_name}:"]
        try:
            lines += dis.Bytecode(part.replace(co_consts=tuple(map(_brief, part.co_consts)))).dis().splitlines()
        except (IndexError, ValueError) as error:
            lines.append(f"(malformed bytecode: {error})")
    text = "".join(f"# {line if line.isprintable() else ascii(line)}".rstrip() + "\n" for line in lines)
    return Rendering(text, False, why_not)
