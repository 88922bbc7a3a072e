"""Ulysses attention as one operator: each rank trades its tokens of all heads for all tokens of its heads, and back.

Lengths, the rank and the number of ranks are read when it runs, so one graph serves any of them.

Ranks differ in how often they run a block in one call. One that compiles it runs it eager, then as a graph to check it,
under the store's lock, and then again; one that finds the graph, or gives up on it, runs it once. But on each path the
eager run, if there is one, comes first and holds no lock. So only the first run of a call communicates, and a graph
that follows an eager run is handed that run's answers. Every rank then makes the same collective calls.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from diffusers.models.attention_dispatch import dispatch_attention_fn
from torch import Tensor

from hotblocks.errors import HotblocksError
from hotblocks.parallel.ranks import Ranks, explaining_lost_contact, join

# A relative RMS difference that rounding does not explain, even in half precision.
GROSS_DIFFERENCE = 0.1
_TOKENS, _HEADS = 1, 2  # axes


@dataclass
class _BlockCall:
    """The operator's answers and error during one call of a block."""

    answered: list[tuple[list[Tensor], Tensor]] = field(default_factory=list)  # in its eager run
    error: HotblocksError | None = None


class _Running(threading.local):
    """The block call that this thread is in."""

    block: _BlockCall | None = None


_RUNNING = _Running()


def begin_block() -> None:
    _RUNNING.block = _BlockCall()


def end_block() -> HotblocksError | None:
    """Returns what went wrong in its graph. Generated code cannot pass an exception on."""
    block, _RUNNING.block = _RUNNING.block, None
    return block.error if block else None


@torch.library.custom_op("hotblocks::ulysses_attention", mutates_args=())
def _operator(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float | None, backend: str, in_graph: bool
) -> Tensor:
    """Attention over all ranks' tokens.

    Tensors are (batch, this rank's tokens, heads, width). The mask is laid out as the keys, with a width of 1.
    """
    operands = [query, key, value, *([] if mask is None else [mask])]
    block = _RUNNING.block
    if block is None:
        return _attend(operands, scale, backend)
    if not in_graph:
        block.answered.append((operands, answer := _attend(operands, scale, backend)))
        return answer
    if block.answered:
        return _answer_of_eager_run(block, operands)
    if block.error is None:
        try:
            return _attend(operands, scale, backend)
        except HotblocksError as error:
            block.error = error
    return query.new_full(_result_shape(query, value), math.nan)


@_operator.register_fake
def _(query: Tensor, key: Tensor, value: Tensor, *_: object) -> Tensor:
    return query.new_empty(_result_shape(query, value))


def gather(part: Tensor, axis: int) -> Tensor:
    """The parts of all ranks, joined in their order."""
    ranks, axis = join(), axis % part.ndim
    with explaining_lost_contact():
        lengths = [length for (length,) in ranks.gather_numbers([part.shape[axis]])]
        return _trade(ranks, part.expand(ranks.size, *part.shape), (0, [1] * ranks.size), (axis + 1, lengths))[0]


def relative_difference(got: Tensor, want: Tensor) -> float:
    """The norm of the difference over that of `want`. Values are clamped, since a mask's are infinite, or nearly."""
    got, want = (tensor.float().nan_to_num(0).clamp(-1e9, 1e9) for tensor in (got, want))
    return float((got - want).norm() / want.norm().clamp(min=1e-12))


def _result_shape(query: Tensor, value: Tensor) -> tuple[int, ...]:
    return (*query.shape[:-1], value.shape[-1])


def _answer_of_eager_run(block: _BlockCall, operands: list[Tensor]) -> Tensor:
    """The eager run's answer for these operands. Matching them also checks the graph that computed them."""
    shapes = [operand.shape for operand in operands]
    candidates = [
        (max(map(relative_difference, operands, earlier)), answer)
        for earlier, answer in block.answered
        if [operand.shape for operand in earlier] == shapes
    ]
    difference, answer = min(candidates, key=lambda pair: pair[0], default=(math.inf, None))
    if answer is None or difference > GROSS_DIFFERENCE:
        raise RuntimeError("the graph gave attention other inputs than the block itself did")
    return answer.clone()  # generated code writes into what it is given


def _attend(operands: list[Tensor], scale: float | None, backend: str) -> Tensor:
    ranks, (batch, tokens, heads, _) = join(), operands[0].shape
    with explaining_lost_contact():
        rows = ranks.gather_numbers([tokens, operands[1].shape[_TOKENS], batch, heads, len(operands)])
        if any(row[2:] != rows[0][2:] for row in rows):
            raise HotblocksError("The ranks are at different layers. Make the same calls, of one model, on each.")
        queries, keys = [row[0] for row in rows], [row[1] for row in rows]
        shares = [heads // ranks.size + (rank < heads % ranks.size) for rank in range(ranks.size)]
        query, key, value, *mask = (
            _trade(ranks, operand, (_HEADS, shares), (_TOKENS, keys if index else queries))
            for index, operand in enumerate(operands)
        )
        if shares[ranks.rank]:
            attn_mask = mask[0].permute(0, 2, 3, 1).contiguous() if mask else None
            result = dispatch_attention_fn(query, key, value, attn_mask, scale=scale, backend=backend or None)
        else:  # There are more ranks than heads.
            result = query.new_empty(_result_shape(query, value))
        return _trade(ranks, result.to(query.dtype), (_TOKENS, queries), (_HEADS, shares))


def _trade(ranks: Ranks, tensor: Tensor, cut: tuple[int, Sequence[int]], joined: tuple[int, Sequence[int]]) -> Tensor:
    """Send each rank its part of one axis, and join the parts received along another. Each comes with its sizes."""
    parts = tensor.split(list(cut[1]), cut[0])
    own, axis = parts[ranks.rank].shape, joined[0]
    shapes = [(*own[:axis], size, *own[axis + 1 :]) for size in joined[1]]
    sending, receiving = [part.numel() for part in parts], list(map(math.prod, shapes))
    sent, received = tensor.new_empty(sum(sending)), tensor.new_empty(sum(receiving))
    for place, part in zip(sent.split(sending), parts, strict=True):
        place.view(part.shape).copy_(part)
    dist.all_to_all_single(received, sent, receiving, sending, group=ranks.group)
    return torch.cat([part.view(shape) for part, shape in zip(received.split(receiving), shapes, strict=True)], axis)
