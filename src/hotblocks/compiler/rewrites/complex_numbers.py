"""Complex arithmetic as real arithmetic, since Inductor generates no code for it. Rotary embeddings are the user."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from hotblocks import _torch
from hotblocks.compiler.rewrites.editing import emit, traced

aten = torch.ops.aten


@dataclass(frozen=True)
class _Parts:
    """A complex tensor as two real ones."""

    real: Any
    imag: Any


def _multiply(a: Any, b: Any) -> _Parts:
    if not isinstance(a, _Parts):
        a, b = b, a
    if not isinstance(b, _Parts):
        return _Parts(a.real * b, a.imag * b)
    return _Parts(a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real)


def _convert(z: _Parts, dtype: torch.dtype | None = None, **rest: Any) -> _Parts:
    real_dtype = dtype.to_real() if dtype else None
    return _Parts(*(_torch.TO_COPY(part, dtype=real_dtype, **rest) for part in (z.real, z.imag)))


_RULES: dict[Any, Callable[..., Any]] = {
    aten.view_as_complex.default: lambda pairs: _Parts(aten.select.int(pairs, -1, 0), aten.select.int(pairs, -1, 1)),
    aten.view_as_real.default: lambda z: aten.stack.default([z.real, z.imag], -1),
    aten.polar.default: lambda radius, angle: _Parts(radius * angle.cos(), radius * angle.sin()),
    aten.mul.Tensor: _multiply,
    _torch.CONJUGATE: lambda z: _Parts(z.real, -z.imag),
    _torch.TO_COPY: _convert,
}

# These treat the real and the imaginary part alike.
_PARTWISE = {
    *(aten.add.Tensor, aten.sub.Tensor, aten.neg.default, aten.clone.default, aten.alias.default),
    *(aten.view.default, _torch.UNSAFE_VIEW, aten.expand.default, aten.repeat.default),
    *(aten.unsqueeze.default, aten.squeeze.dim, aten.permute.default, aten.transpose.int),
    *(aten.slice.Tensor, aten.select.int, aten.index.Tensor, aten.cat.default, aten.stack.default),
    *(aten.split.Tensor, aten.split_with_sizes.default, operator.getitem),
}


def lower_complex_numbers(graph: fx.Graph) -> bool:
    """Lowers every complex operation, or none: one without a rule leaves the graph to torch's complex kernels."""
    involved = [node for node in graph.nodes if _is_complex(node) or any(map(_is_complex, node.all_input_nodes))]
    if not involved or not all(map(_has_rule, involved)):
        return False
    parts: dict[fx.Node, tuple[fx.Node, fx.Node]] = {}
    for node in involved:
        _lower(node, parts)
    for node in reversed(involved):
        graph.erase_node(node)
    return True


def _lower(node: fx.Node, parts: dict[fx.Node, tuple[fx.Node, fx.Node]]) -> None:
    operands = node.all_input_nodes

    def compute(*proxies: Any) -> Any:
        given = dict(zip(operands, proxies, strict=True))

        def call(function: Any, of_complex: Callable[[Any], Any]) -> Any:
            args, kwargs = fx.node.map_arg(
                (node.args, node.kwargs), lambda used: of_complex(given[used]) if used in parts else given[used]
            )
            return function(*args, **kwargs)

        if node.target in _PARTWISE:
            return call(node.target, operator.itemgetter(0)), call(node.target, operator.itemgetter(1))
        result = call(_RULES[node.target], lambda pair: _Parts(*pair))
        return (result.real, result.imag) if isinstance(result, _Parts) else result

    result = emit(node, compute, *(parts.get(operand, operand) for operand in operands))
    if _is_complex(node):
        parts[node] = result
    else:
        result.meta["val"] = node.meta["val"]
        node.replace_all_uses_with(result)


def _is_complex(node: Any) -> bool:
    value = node.meta.get("val") if isinstance(node, fx.Node) else node
    if isinstance(value, list | tuple):
        return bool(value) and all(map(_is_complex, value))
    return isinstance(value, Tensor) and value.is_complex()


def _has_rule(node: fx.Node) -> bool:
    if node.op != "call_function" or any(isinstance(operand, complex) for operand in node.args):
        return False
    if node.target in (aten.add.Tensor, aten.sub.Tensor):
        return _is_complex(node.args[:2]) and not node.kwargs
    if node.target in (aten.cat.default, aten.stack.default):
        return _is_complex(node.args[0])
    if node.target == _torch.TO_COPY:
        return _is_complex(node) and _is_complex(node.args[0])
    if node.target == aten.mul.Tensor:  # Promotion among real dtypes differs where a factor has no dimensions.
        return all(traced(factor).ndim > 0 for factor in node.args if _is_complex(factor))
    return node.target in _RULES or node.target in _PARTWISE
