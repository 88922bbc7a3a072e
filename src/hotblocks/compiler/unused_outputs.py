"""Leaves a gradient None where eager would, for a compiled graph of which only some outputs are used.

A compiled backward pass takes zeros for the gradient of an unused output, and so gives zeros to the weights behind it.
An optimizer skips None, but applies weight decay and momentum to zeros.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, fx
from torch.autograd.graph import Node, get_gradient_edge

from hotblocks import _torch
from hotblocks._torch import pytree


def inputs_behind_outputs(module: fx.GraphModule) -> list[set[int]]:
    """For each output of a graph from Dynamo, the positions of the inputs that its gradient flows to."""
    behind = {node: {at} for at, node in enumerate(module.graph.find_nodes(op="placeholder"))}
    for node in module.graph.nodes:
        if node not in behind:
            values = pytree.tree_leaves(_torch.example_of(node))
            flows = any(isinstance(value, Tensor) and value.requires_grad for value in values)
            behind[node] = set().union(*(behind[each] for each in node.all_input_nodes if flows))
    return [behind.get(output, set()) for output in pytree.tree_leaves(module.graph.output_node().args)]


def sparing_unused(compiled: Callable[..., Sequence[Any]], behind: list[set[int]]) -> Callable[..., Sequence[Any]]:
    """Wraps a compiled function, so that the inputs behind only unused outputs get None as their gradient."""

    def run(*inputs: Any) -> Sequence[Any]:
        outputs = compiled(*inputs)
        made = {at: each for at, each in enumerate(outputs) if isinstance(each, Tensor) and each.grad_fn is not None}
        if node := next(filter(None, (_compiled_node(each.grad_fn) for each in made.values())), None):
            _hook(node, inputs, made, behind)
        return outputs

    return run


def _compiled_node(node: Any) -> Node | None:
    """The compiled backward node behind an output, which may be a view of what the graph computed."""
    while node is not None and not _torch.is_compiled_backward(node):
        node = node.next_functions[0][0] if len(node.next_functions) == 1 else None
    return node


def _hook(node: Node, inputs: Sequence[Any], outputs: dict[int, Tensor], behind: list[set[int]]) -> None:
    reached: set[int] = set()

    def note(position: int, gradient: Tensor | None) -> None:
        if gradient is not None:
            reached.add(position)

    for position, output in outputs.items():
        output.register_hook(functools.partial(note, position))
    trained = {at: each for at, each in enumerate(inputs) if isinstance(each, Tensor) and each.requires_grad}
    positions = {tuple(get_gradient_edge(each)[:2]): at for at, each in trained.items()}
    sources, count = [positions.get(tuple(edge)) for edge in node.next_functions], len(outputs)

    def spare(gradients: tuple[Tensor | None, ...], _: Any) -> tuple[Tensor | None, ...] | None:
        used, is_whole = set().union(*(behind[position] for position in reached)), len(reached) == count
        reached.clear()
        if is_whole:
            return None
        # `behind` misses what flows through a write into a view, so a gradient that is not zero is always kept.
        return tuple(
            None if gradient is not None and at not in used and not gradient.nan_to_num().any() else gradient
            for at, gradient in zip(sources, gradients, strict=True)
        )

    node.register_hook(spare)
