"""Checks that all ranks were given the same call, since each computes a part of it."""

from __future__ import annotations

import zlib
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from hotblocks._torch import pytree
from hotblocks.compiler.call import as_real
from hotblocks.errors import HotblocksError
from hotblocks.parallel.ranks import Ranks, explaining_lost_contact, join
from hotblocks.parallel.ulysses import GROSS_DIFFERENCE, relative_difference


def agreed(ranks: Ranks, arguments: Any) -> Any:
    """Rank 0's arguments, so that rounding on unlike machines cannot build up. A larger difference is an error."""
    leaves, structure = pytree.tree_flatten(arguments)
    _check_same(ranks, zlib.crc32(repr(list(map(_outline, leaves))).encode()))
    tensors = {id(leaf): leaf for leaf in leaves if isinstance(leaf, Tensor)}
    first = {key: _of_rank_0(ranks, tensor) for key, tensor in tensors.items()}
    differences = (relative_difference(as_real(tensors[key]), as_real(first[key])) for key in tensors)
    _check_same(ranks, ranks.rank > 0 and any(difference > GROSS_DIFFERENCE for difference in differences))
    return pytree.tree_unflatten([first.get(id(leaf), leaf) for leaf in leaves], structure)


def sum_over_ranks(numbers: list[float]) -> list[float]:
    """Sums numbers over the ranks. The result is the same on each, to the last bit."""
    total = torch.tensor(numbers, dtype=torch.float64, device="cpu")
    with explaining_lost_contact():
        dist.all_reduce(total, group=join().group)
    return total.tolist()


def _outline(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return leaf.shape, leaf.dtype, leaf.device.type
    return leaf if isinstance(leaf, int | float | str) else type(leaf).__name__


def _of_rank_0(ranks: Ranks, tensor: Tensor) -> Tensor:
    copy = tensor.clone(memory_format=torch.contiguous_format)
    dist.broadcast(copy.view(-1).view(torch.uint8), 0, group=ranks.group)
    return copy


def _check_same(ranks: Ranks, number: int) -> None:
    if any(row != [number] for row in ranks.gather_numbers([int(number)])):
        raise HotblocksError(
            'With parallel="context" the ranks make one picture, but they were given different noise or inputs. Make '
            "the same call on each, with the same seed: generator=torch.Generator().manual_seed(0)."
        )
