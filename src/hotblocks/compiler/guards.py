"""Which sizes a compiled graph is right for. The compiled code itself checks nothing."""

from __future__ import annotations

import ast
import re
from collections.abc import Sequence

from torch import Tensor

from hotblocks import _torch
from hotblocks.compiler.call import Call


def collect_guards(fake_inputs: Sequence[Tensor]) -> list[str]:
    """A trace's conditions on sizes. Call it after compiling: a back end adds some, such as for 32-bit indexing."""
    return _conjuncts(ast.parse(_torch.size_guards(fake_inputs), mode="eval").body)


def _conjuncts(expression: ast.expr) -> list[str]:
    if isinstance(expression, ast.BoolOp) and isinstance(expression.op, ast.And):
        return [guard for value in expression.values for guard in _conjuncts(value)]
    return [ast.unparse(expression)]


def failed_guard(guards: Sequence[str], call: Call) -> str | None:
    """The first guard that this call breaks, in the call's own words, or None."""
    axes = [
        (index, axis, size)
        for index, tensor in enumerate(call.tensors)
        for axis, size in enumerate((*tensor.shape, *[2] * tensor.is_complex()))
    ]
    scope = {**_torch.guard_functions(), "L": {f"t{number}": size for number, (_, _, size) in enumerate(axes)}}
    for guard in guards:
        try:
            if eval(guard, scope):
                continue
        except ZeroDivisionError:
            pass
        names = call.tensor_names()
        spelled = [names[index] + ("" if index in call.free_numbers else f".shape[{axis}]") for index, axis, _ in axes]
        return re.sub(r"L\['t(\d+)'\]", lambda match: spelled[int(match[1])], guard)  # noqa: B023
    return None
