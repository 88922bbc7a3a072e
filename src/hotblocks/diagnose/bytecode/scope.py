"""The names of one function: its parameters, what it must declare, and new names that clash with none."""

from __future__ import annotations

import ast
import inspect
import itertools
import re
import types
from typing import Any

from hotblocks.diagnose.bytecode.instructions import Unsupported
from hotblocks.diagnose.bytecode.nodes import call, is_identifier, literal, load

# Dynamo sets each of these once, so it does not matter when they are read.
DYNAMO_GLOBALS = ("__compiled_fn", "__resume_at", "__import_", "__builtins_dict__")


def identifier(name: str) -> str:
    return name if is_identifier(name) else "_" + re.sub(r"\W+", "_", name, flags=re.ASCII).strip("_")


def all_names(code: types.CodeType) -> set[str]:
    inner = (all_names(constant) for constant in code.co_consts if isinstance(constant, types.CodeType))
    return {*code.co_names, *code.co_varnames, *code.co_cellvars, *code.co_freevars}.union(*inner)


class FunctionScope:
    """Names the variables of one function, and builds its `def`."""

    def __init__(self, code: types.CodeType, enclosing: frozenset[str]) -> None:
        self.code, self.enclosing = code, enclosing
        self.cells = {*code.co_cellvars, *code.co_freevars}
        self._taken = all_names(code)
        self._locals = {name: name if is_identifier(name) else self.fresh(name) for name in code.co_varnames}
        self.variables = frozenset({*self._locals.values(), *self.cells})
        self._globals: set[str] = set()
        stars = sum(bool(code.co_flags & flag) for flag in (inspect.CO_VARARGS, inspect.CO_VARKEYWORDS))
        self.parameters = list(self._locals.values())[: code.co_argcount + code.co_kwonlyargcount + stars]

    def fresh(self, hint: str) -> str:
        hint = identifier(hint)
        candidates = itertools.chain([hint], (f"{hint}_{number}" for number in itertools.count(1)))
        self._taken.add(name := next(name for name in candidates if name not in self._taken))
        return name

    def local(self, name: str) -> str:
        return self._locals[name]

    def can_name_global(self, name: str) -> bool:
        return is_identifier(name) and name not in self.variables

    def global_place(self, name: str, *, written: bool) -> ast.Name | ast.Subscript:
        if name == "locals":
            raise Unsupported("it calls locals(), which would also see the temporaries")
        if not self.can_name_global(name):
            return ast.Subscript(call("builtins:globals"), literal(name), ast.Load())
        if written or name in self.enclosing:
            self._globals.add(name)
        return load(name)

    def is_globals(self, constant: Any) -> bool:
        own = (name for name in self.code.co_names if name.startswith(("__compiled_fn", "__resume_at")))
        return type(constant) is dict and any(name in constant for name in own)

    def enclose(self, definition: ast.FunctionDef, code: types.CodeType) -> tuple[ast.FunctionDef, ast.expr]:
        """A definition that gives `code` its free variables, and an expression for the function."""
        if not code.co_freevars:
            return definition, load(definition.name)
        outer = _parse(f"def {self.fresh('make_' + definition.name)}({', '.join(code.co_freevars)}): pass")
        outer.body = [definition, ast.Return(load(definition.name))]
        return outer, call(outer.name, *(literal(None) for _ in code.co_freevars))

    def definition(self, name: str, body: list[ast.stmt]) -> ast.FunctionDef:
        code, parameters = self.code, [ast.arg(parameter) for parameter in self.parameters]
        definition = _parse(f"def {name}(): pass")
        args = definition.args
        args.kwarg = parameters.pop() if code.co_flags & inspect.CO_VARKEYWORDS else None
        args.vararg = parameters.pop() if code.co_flags & inspect.CO_VARARGS else None
        args.posonlyargs = parameters[: code.co_posonlyargcount]
        args.args = parameters[code.co_posonlyargcount : code.co_argcount]
        args.kwonlyargs, args.kw_defaults = parameters[code.co_argcount :], [None] * code.co_kwonlyargcount
        definition.body = [*self._declarations(body), *body] or [ast.Pass()]
        return definition

    def _declarations(self, body: list[ast.stmt]) -> list[ast.stmt]:
        """Give temporaries and imports their final names, and declare whatever Python would not work out."""
        lines = [f"global {', '.join(sorted(self._globals))}"] if self._globals else []
        lines += [f"nonlocal {', '.join(self.code.co_freevars)}"] if self.code.co_freevars else []
        final: dict[str, str] = {}
        numbers = itertools.count(1)
        read, written = set(self.code.co_cellvars), {*self.parameters, *self.code.co_freevars}
        todo: list[ast.AST] = list(reversed(body))
        while todo:
            node = todo.pop()
            children = list(ast.iter_child_nodes(node))
            todo += reversed(
                [node.args, *filter(None, [node.returns])] if isinstance(node, ast.FunctionDef) else children
            )
            field = "id" if isinstance(node, ast.Name) else "name"
            if not (old := getattr(node, "asname", None) or getattr(node, field, None)):
                continue
            if old not in final and old.startswith("%"):
                final[old] = self.fresh(f"_t{next(numbers)}")
            elif old not in final and ":" in old:
                module, imported = old.split(":")
                final[old] = new = self.fresh(imported)
                lines.append(f"from {module} import {imported}" + (f" as {new}" if new != imported else ""))
            if old in final:
                setattr(node, field, final[old])
            (read if isinstance(getattr(node, "ctx", None), ast.Load) else written).add(old)
        # A variable that only dead code sets would otherwise be taken for a global.
        lines += [f"{name}: object" for name in sorted(read & self.variables - written)]
        return ast.parse("\n".join(lines)).body


def _parse(text: str) -> ast.FunctionDef:
    definition = ast.parse(text).body[0]
    assert isinstance(definition, ast.FunctionDef)
    return definition
