"""Small syntax trees, and constants as expressions.

Until a function is finished, a temporary is named `%N`, and something that it must import `module:name`.
"""

from __future__ import annotations

import ast
import keyword
import math
import sys
import types
import unicodedata
from typing import Any, TypeVar

from hotblocks.diagnose.bytecode.instructions import Unsupported

Node = TypeVar("Node", bound=ast.AST)


def pure(node: Node) -> Node:
    """Mark a node whose own step neither has an effect nor sees one, so that others may move past it."""
    vars(node)["pure"] = True
    return node


def is_pure(node: ast.AST) -> bool:
    return isinstance(node, ast.Constant | ast.keyword | ast.expr_context) or "pure" in vars(node)


def is_identifier(text: object) -> bool:
    spelled = isinstance(text, str) and text.isidentifier() and unicodedata.is_normalized("NFKC", text)
    return spelled and not keyword.iskeyword(str(text))


def is_temporary(node: ast.AST) -> bool:
    return isinstance(node, ast.Name) and node.id.startswith("%")


def load(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def store(name: str) -> ast.Name:
    return ast.Name(name, ast.Store())


def assign(target: ast.expr, value: ast.expr) -> ast.Assign:
    return ast.Assign([target], value, lineno=0)


def attribute(value: ast.expr, name: str) -> ast.Attribute:
    if not is_identifier(name):
        raise Unsupported(f"the attribute {name!r} is not an identifier")
    return ast.Attribute(value, name, ast.Load())


def call(function: str, *args: ast.expr) -> ast.Call:
    return ast.Call(pure(load(function)), list(args), [])


def negate(test: ast.expr) -> ast.expr:
    """The opposite of `test`, where only its truth matters."""
    match test:
        case ast.UnaryOp(ast.Not(), operand):
            return operand
        case ast.BoolOp(op, tests) if all(isinstance(getattr(part, "op", None), ast.Not) for part in tests):
            return ast.BoolOp(ast.And() if isinstance(op, ast.Or) else ast.Or(), [negate(part) for part in tests])
        case ast.Compare(left, [ast.Is() | ast.IsNot() as op], right):
            return ast.Compare(left, [ast.IsNot() if isinstance(op, ast.Is) else ast.Is()], right)
    return ast.UnaryOp(ast.Not(), test)


def _steps(function: Any) -> tuple[Any, ...]:
    code = function.__code__
    return code.co_code, code.co_consts, code.co_varnames


def literal(value: Any) -> ast.expr:
    """An expression that evaluates to the constant. Raises `Unsupported` if there is none."""
    kind = type(value)
    if kind is float and math.isnan(value):
        return pure(call("builtins:float", ast.Constant("nan")))
    if kind in (int, float) and (value < 0 or (value == 0 and math.copysign(1, value) < 0)):
        return pure(ast.UnaryOp(ast.USub(), ast.Constant(-value)))  # or `(-1) ** n` would lose its brackets
    if kind in (int, float, bool, str, bytes, types.NoneType, types.EllipsisType):
        return ast.Constant(value)
    if kind is tuple:
        return pure(ast.Tuple([literal(item) for item in value], ast.Load()))
    if kind is slice:
        return pure(ast.Slice(*(literal(part) for part in (value.start, value.stop, value.step))))
    if kind is frozenset:
        return pure(call("builtins:frozenset", literal(tuple(value))))
    if kind is complex:
        return pure(call("builtins:complex", literal(value.real), literal(value.imag)))
    if kind is dict and vars(sys.modules.get(value.get("__name__", ""), sys)) is value:
        return attribute(call("importlib:import_module", literal(value["__name__"])), "__dict__")
    if kind is dict and "__builtins__" not in value:  # the annotations of a function that Dynamo makes again
        return pure(ast.Dict([literal(key) for key in value], [literal(item) for item in value.values()]))
    if kind is types.FunctionType and _steps(value) == _steps(lambda: None):  # Dynamo calls it to drop a NULL
        return ast.parse("lambda: None", mode="eval").body
    if kind.__module__ == "torch" and kind.__name__ in ("device", "Size"):
        return pure(call(f"torch:{kind.__name__}", literal(tuple(value) if kind.__name__ == "Size" else str(value))))
    if kind.__module__ == "torch" and kind.__name__ in ("dtype", "layout", "memory_format"):
        return pure(load(str(value).replace(".", ":")))
    if kind is types.MethodType and isinstance(value.__self__, type):  # such as a named tuple's `_make`
        return attribute(literal(value.__self__), value.__name__)
    if isinstance(value, type | types.FunctionType | types.BuiltinFunctionType):
        module: Any = sys.modules.get(value.__module__)
        if module and vars(module).get(value.__name__) is value:
            return pure(load(f"{value.__module__}:{value.__name__}"))
    raise Unsupported(f"a constant of type {kind.__name__} cannot be written down")
