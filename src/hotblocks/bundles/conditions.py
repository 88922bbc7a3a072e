"""What a graph assumes of its inputs' sizes, as arithmetic over `n0`, `n1`... It is read, and never run."""

from __future__ import annotations

import ast
import math
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor


def _power(base: float, exponent: float) -> float:
    if abs(exponent) > 8 or abs(base) > 2**64:
        raise ValueError("no size is that large")
    return base**exponent


_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: _power,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.USub: operator.neg,
    ast.Not: operator.not_,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "max": max,
    "min": min,
    "abs": abs,
    "float": float,
    "int": int,
    "round": round,
    "math.floor": math.floor,
    "math.ceil": math.ceil,
    "math.trunc": math.trunc,
    "math.sqrt": math.sqrt,
    "torch.sym_float": float,
    "torch.sym_max": max,
    "torch.sym_min": min,
    "torch._sym_sqrt": math.sqrt,
}
# torch traces every size as if it could not be 1, to spare itself the question of broadcasting.
_NOT_ONE = re.compile(r"2 <= .*|1 (<|!=) .*|.* (!= 1|> 1|>= 2)")


def from_guards(guards: Sequence[str], smallest: Mapping[str, Tensor], is_free: Sequence[bool]) -> list[str]:
    """The guards on free sizes. "Not 1" is dropped for a size that is 1 in `smallest`, which the export checks."""
    conditions = [re.sub(r"L\['t(\d+)'\]", r"n\1", guard) for guard in guards]
    on_free = [text for text in conditions if any(is_free[int(number)] for number in re.findall(r"\bn(\d+)", text))]
    return [text for text in on_free if not (_NOT_ONE.fullmatch(text) and unmet([text], smallest))]


def unmet(conditions: Sequence[str], inputs: Mapping[str, Tensor]) -> str | None:
    """The first condition that these inputs break, spelled with their names, or None."""
    axes = [(f"{name}.shape[{at}]", size) for name, tensor in inputs.items() for at, size in enumerate(tensor.shape)]
    sizes = {f"n{number}": size for number, (_, size) in enumerate(axes)}
    for text in conditions:
        try:
            if _value(ast.parse(text, mode="eval").body, sizes):
                continue
        except ZeroDivisionError:
            pass
        named = [axes[int(number)] for number in dict.fromkeys(re.findall(r"\bn(\d+)", text))]
        spelled = re.sub(r"\bn(\d+)", lambda match: axes[int(match[1])][0], text)
        return f"{spelled}, and {' and '.join(f'{name} is {size}' for name, size in named)}"
    return None


def _value(node: ast.expr, sizes: Mapping[str, int]) -> Any:
    match node:
        case ast.Constant(int() | float() as number):
            return number
        case ast.Name(name) if name in sizes:
            return sizes[name]
        case ast.BinOp(left, kind, right) | ast.Compare(left, [kind], [right]) if type(kind) in _OPERATORS:
            return _OPERATORS[type(kind)](_value(left, sizes), _value(right, sizes))
        case ast.UnaryOp(sign, operand) if type(sign) in _OPERATORS:
            return _OPERATORS[type(sign)](_value(operand, sizes))
        case ast.BoolOp(joint, terms):
            return (all if isinstance(joint, ast.And) else any)(_value(term, sizes) for term in terms)
        case ast.IfExp(test, body, otherwise):
            return _value(body if _value(test, sizes) else otherwise, sizes)
        case ast.Call(function, operands, []) if ast.unparse(function) in _FUNCTIONS:
            return _FUNCTIONS[ast.unparse(function)](*(_value(operand, sizes) for operand in operands))
    raise ValueError(f"{ast.unparse(node)[:60]!r} is not arithmetic on sizes")
