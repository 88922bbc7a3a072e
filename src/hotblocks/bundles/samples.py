"""The calls that a denoiser is traced and checked with, and which of their axes follow which of the user's ranges."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from hotblocks.bundles.arguments import Arguments, by_name, mapped, tensors
from hotblocks.bundles.ranges import Range
from hotblocks.errors import HotblocksError
from hotblocks.model.components import main_weight

Terms = dict[tuple[str, int], list[str]]  # for an argument's axis, the ranges that move it
TEXT = "encoder_hidden_states"
USUAL_BATCH = Range(1, 4)


@dataclass(frozen=True)
class SampleCalls:
    """A denoiser's arguments at the bottom of every range, within them, and at the top. The last is never run."""

    small: Arguments
    usual: Arguments
    large: Arguments
    terms: Terms


def placed(arguments: Arguments, model: nn.Module, *, cast: bool) -> Arguments:
    """Copies arguments to the weights' device, so that a trace cannot meet two, and with `cast` to their dtype."""
    weight = main_weight({"": model})

    def follow(name: str, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        # Half precision cannot count to 1000.
        casts = cast and leaf.is_floating_point() and name != "timestep" and not name.endswith("_ids")
        return leaf.detach().to(weight.device, weight.dtype if casts else leaf.dtype, copy=True)

    return mapped(follow, arguments)


def resized(arguments: Arguments, sizes: Mapping[tuple[str, int], int]) -> Arguments:
    """The arguments, with some axes cut short or repeated."""

    def resize(name: str, leaf: Any) -> Any:
        for (owner, axis), size in sizes.items():
            if owner == name and isinstance(leaf, Tensor):
                leaf = leaf.index_select(axis, torch.arange(size, device=leaf.device) % leaf.shape[axis])
        return leaf

    return mapped(resize, arguments)


def text_axes(arguments: Arguments) -> list[tuple[str, int]]:
    """The axes that follow the prompt's length, found by diffusers' names where no pipeline shows them."""
    found = tensors(arguments)
    if TEXT not in found or found[TEXT].ndim != 3:
        return []
    others = [(name, tensor.ndim - 1) for name, tensor in found.items() if name.endswith("_mask") and tensor.ndim]
    others += [("txt_ids", 0)] * ("txt_ids" in found)
    return [(TEXT, 1), *((name, at) for name, at in others if found[name].shape[at] == found[TEXT].shape[1])]


def from_example(
    model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], given: dict[str, Range], *, static: bool
) -> tuple[SampleCalls, dict[str, Range]]:
    """Samples for a module on its own. Sizes are its first tensor's, and only the batch is free unless asked for."""
    try:
        example = placed(by_name(model, args, kwargs), model, cast=True)
    except TypeError as error:
        raise HotblocksError(
            f"A module has no pipeline to record a call from, so give `args` and `kwargs` for one ({error})."
        ) from None
    found = {name: tensor for name, tensor in tensors(example).items() if tensor.ndim}
    first = next(iter(found.values()), torch.empty(0))
    images = [name for name, tensor in found.items() if tensor.ndim >= 4 and tensor.shape[-2:] == first.shape[-2:]]
    rows = [name for name, tensor in found.items() if len(tensor) == len(first) and name not in ("txt_ids", "img_ids")]
    axes = {
        "batch": [(name, 0) for name in rows],
        "height": [(name, found[name].ndim - 2) for name in images],
        "width": [(name, found[name].ndim - 1) for name in images],
        "tokens": text_axes(example),
    }
    refuse_idle(given, [term for term in axes if axes[term]], type(model).__name__)
    natural = {term: found[each[0][0]].shape[each[0][1]] for term, each in axes.items() if each}
    ranges = {term: Range(size, size) for term, size in natural.items()}
    if not static and rows:
        ranges["batch"] = Range(1, max(USUAL_BATCH.most, natural["batch"]))
    ranges |= given
    terms: Terms = defaultdict(list)
    for term in ranges:
        for axis in axes[term]:
            terms[axis].append(term)
    calls = [
        resized(example, {axis: sizes[term] for term in ranges for axis in axes[term]})
        for sizes in corners(ranges, natural)
    ]
    return SampleCalls(calls[0], calls[1], calls[2], dict(terms)), ranges


def corners(ranges: Mapping[str, Range], natural: Mapping[str, int]) -> list[dict[str, int]]:
    """The sizes of the three samples. A batch costs time, so it is the least that will do."""
    wanted = {**natural, **{term: sizes.least + 1 for term, sizes in ranges.items() if term == "batch"}}
    return [
        {term: sizes.least for term, sizes in ranges.items()},
        {term: sizes.second(wanted[term]) for term, sizes in ranges.items()},
        {term: sizes.most for term, sizes in ranges.items()},
    ]


def refuse_idle(given: Mapping[str, Range], usable: list[str], owner: str) -> None:
    for term in given:
        if term not in usable:
            raise HotblocksError(f"{owner} has no {term} to set. Leave {term} out.")
