"""Turns values on the stack into expressions, and works on lists, tuples and dicts without building them."""

from __future__ import annotations

import ast
import itertools
import types
from collections.abc import Callable
from typing import Any

from hotblocks.diagnose.bytecode.instructions import Op, Unsupported
from hotblocks.diagnose.bytecode.nodes import assign, attribute, call, literal, load, pure, store
from hotblocks.diagnose.bytecode.scope import FunctionScope
from hotblocks.diagnose.bytecode.state import (
    NULL,
    ClosureCell,
    Const,
    Fixed,
    LazyDisplay,
    Local,
    Path,
    Spread,
    Value,
)

_BOUNDS = {int, type(None)}


class Values:
    """The part of `Machine` that makes expressions and handles collections."""

    def __init__(
        self, scope: FunctionScope, ops: list[Op], define: Callable[[types.CodeType, str], ast.FunctionDef]
    ) -> None:
        self.scope, self.ops, self.define = scope, ops, define
        self._numbers = itertools.count()

    def temporary(self) -> Fixed:
        return Fixed(f"%{next(self._numbers)}")

    def keep(self, path: Path, expression: ast.expr) -> Fixed:
        """Assign the expression to a new temporary, and return that."""
        temporary = self.temporary()
        path.body.append(assign(store(temporary.name), expression))
        return temporary

    def take(self, path: Path, count: int) -> list[ast.expr]:
        """Pop `count` values, as expressions."""
        return [self.expression(path, value) for value in path.pop(count)]

    def expression(self, path: Path, value: Value) -> ast.expr:
        match value:
            case Fixed(name) | Local(name):
                return pure(load(name))
            case ClosureCell(name):
                return ast.parse(f"(lambda: {name}).__closure__[0]", mode="eval").body
            case Spread(copy):
                return pure(ast.Starred(self.expression(path, copy), ast.Load()))
            case Const(types.CodeType() as code):
                definition, function = self.scope.enclose(self.define(code, self.scope.fresh(code.co_name)), code)
                path.body.append(definition)
                return attribute(function, "__code__")
            case Const(constant):
                return call("builtins:globals") if self.scope.is_globals(constant) else literal(constant)
            case LazyDisplay():
                if isinstance(items := path.displays[value], tuple):
                    items = path.displays[value] = self.keep(path, self._build(path, value.kind, list(items)))
                return self.expression(path, items)
        raise Unsupported(f"it uses {value.what} as a value")

    def _build(self, path: Path, kind: type, items: list[Value]) -> ast.expr:
        parts = [self.expression(path, item) for item in items]
        if kind is dict:
            return pure(ast.Dict([None if isinstance(key, ast.Starred) else key for key in parts[::2]], parts[1::2]))
        return pure(ast.List(parts, ast.Load()) if kind is list else ast.Tuple(parts, ast.Load()))

    def _access(self, path: Path, name: str, place: ast.Name | ast.Attribute | ast.Subscript) -> ast.AST | None:
        if name.startswith("STORE"):
            place.ctx = ast.Store()
            return assign(place, *self.take(path, 1))
        return ast.Delete([place]) if name.startswith("DELETE") else place

    def _subscript(self, path: Path, name: str) -> Any:
        container, key = path.stack[-2:]
        items: Any = path.items(container, *((list, tuple) if name == "BINARY_SUBSCR" else (list,)))
        index = key.value if isinstance(key, Const) else None
        if items is not None and isinstance(container, LazyDisplay):
            is_item = type(index) is int and -len(items) <= index < len(items)
            is_run = type(index) is slice and index.step is None and {type(index.start), type(index.stop)} <= _BOUNDS
            new = path.stack[-3] if name == "STORE_SUBSCR" else NULL
            if is_item or (is_run and (new is NULL or path.items(new, list, tuple) is not None)):
                path.pop(2 if new is NULL else 3)
                if name == "BINARY_SUBSCR":
                    return items[index] if is_item else path.display(container.kind, items[index])
                if new is NULL:
                    del items[index]
                else:
                    items[index] = new if is_item else path.items(new, list, tuple)
                path.displays[container] = tuple(items)
                return None
        value, position = self.take(path, 2)
        return self._access(path, name, ast.Subscript(value, position, ast.Load()))

    def _collection(self, path: Path, name: str, arg: Any) -> Any:
        match name:
            case "BUILD_LIST" | "BUILD_TUPLE":
                return path.display(list if name == "BUILD_LIST" else tuple, path.pop(arg))
            case "BUILD_SET":
                return ast.Set(self.take(path, arg))
            case "BUILD_SLICE":
                parts = path.pop(arg)
                if len(constants := [part.value for part in parts if isinstance(part, Const)]) == arg:
                    return Const(slice(*constants))
                return pure(ast.Slice(*[self.expression(path, part) for part in parts]))
            case "BUILD_CONST_KEY_MAP":
                keys = path.items(path.stack.pop(), tuple) or []
                return path.display(dict, [item for pair in zip(keys, path.pop(arg), strict=True) for item in pair])
            case "BUILD_MAP":
                items = path.pop(2 * arg)
                if all(isinstance(key, Const) for key in items[::2]):
                    return path.display(dict, items)
                pairs = [self.expression(path, item) for item in items]  # hashing a key may have effects
                return ast.Dict(list(pairs[::2]), pairs[1::2])
            case "LIST_TO_TUPLE":
                if (known := path.items(path.stack[-1], list, spreads=True)) is None:
                    return call("builtins:tuple", *self.take(path, 1))
                path.stack.pop()
                return path.display(tuple, known)
            case "UNPACK_SEQUENCE" | "UNPACK_EX":
                known = path.items(path.stack[-1], list, tuple)
                if name == "UNPACK_SEQUENCE" and known is not None and len(known) == arg:
                    path.stack[-1:] = known[::-1]
                    return None
                parts = [
                    self.temporary() for _ in range(arg if name == "UNPACK_SEQUENCE" else sum(divmod(arg, 256), 1))
                ]
                targets: list[ast.expr] = [store(part.name) for part in parts if isinstance(part, Fixed)]
                if name == "UNPACK_EX":
                    targets[arg % 256] = ast.Starred(targets[arg % 256], ast.Store())
                statement = assign(ast.Tuple(targets, ast.Store()), *self.take(path, 1))
                path.stack += parts[::-1]
                return statement
            case "LIST_APPEND" | "LIST_EXTEND" | "SET_ADD" | "SET_UPDATE" | "MAP_ADD" | "DICT_UPDATE" | "DICT_MERGE":
                added = path.pop(2 if name == "MAP_ADD" else 1)
                return self._grow(path, name, path.stack[-arg], added)
        raise Unsupported(f"it uses the instruction {name}")

    def _grow(self, path: Path, name: str, container: Value, added: list[Value]) -> ast.stmt | None:
        items = path.items(container, list, dict, spreads=True)
        if (
            isinstance(container, LazyDisplay)
            and items is not None
            and (name != "MAP_ADD" or isinstance(added[0], Const))
        ):
            known = path.items(added[0], dict) if "DICT" in name else path.items(added[0], list, tuple, spreads=True)
            if name not in ("LIST_APPEND", "MAP_ADD") and known is not None:
                added = known
            elif name == "LIST_EXTEND":
                spread = ast.Starred(self.expression(path, added[0]), ast.Load())
                added = [Spread(self.keep(path, ast.List([spread], ast.Load())))]
            elif name.startswith("DICT"):
                copy = self.keep(path, ast.Dict([None], [self.expression(path, added[0])]))
                added = [Spread(copy), copy]
            if isinstance(path.displays[container], tuple):  # unless it holds itself, and so was just built
                path.displays[container] = (*items, *added)
                return None
        if name == "DICT_MERGE":  # unlike `update`, it refuses a key that is there already
            both = [ast.keyword(None, self.expression(path, value)) for value in (container, *added)]
            path.substitute(container, self.keep(path, ast.Call(pure(load("builtins:dict")), [], both)))
            return None
        receiver, *args = (self.expression(path, value) for value in (container, *added))
        method = "__setitem__" if name == "MAP_ADD" else name.partition("_")[2].lower()
        return ast.Expr(ast.Call(pure(attribute(receiver, method)), args, []))
