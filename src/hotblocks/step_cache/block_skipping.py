"""Skips blocks while the model's own `forward` runs round them.

A skipped block returns NaNs, except for the last of a stretch, which returns what is expected of the whole stretch. So
nothing need be known of how a model passes tensors on: if one that was skipped reaches the result, that is not finite.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hotblocks._torch import pytree
from hotblocks.compiler.snapshot.values import SCALARS
from hotblocks.model.chain import ForwardCall, Rest
from hotblocks.step_cache import flags
from hotblocks.step_cache.cache import CachedCall, StepCache, l1_norms
from hotblocks.step_cache.history import History

# Each has a history to keep. A model that alternates two kinds of block would have one for every block.
_MOST_STRETCHES = 4


class BlockSkipper:
    """Fills the place `skip` of a block's chain: it either calls the block, or answers for it."""

    def __init__(self, cache: StepCache, kind: type[StackPass], stack: str, count: int) -> None:
        """`count` is the number of blocks in the model that have a skipper."""
        self.cache, self.stack, self._kind, self._count = cache, stack, kind, count

    def __call__(self, rest: Rest, call: ForwardCall) -> Any:
        if (cached := self.cache.current.cached) is None:
            return rest(call)
        cached.block_pass = cached.block_pass or self._kind(cached, self._count)
        return cached.block_pass.visit(self, rest, call)


class _Blank(NamedTuple):
    """A tensor's shape, dtype and device, without its values."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device


class _Stop(NamedTuple):
    """A block's call, as it was at the last computed step."""

    block: BlockSkipper
    structure: Any
    leaves: list[Any]  # with a blank for each tensor of values


@dataclass
class _Stretch:
    """Blocks in a row that work on the same tensors. What they add to their inputs changes less than their outputs."""

    start: int
    end: int = -1
    bases: list[int | None] = field(default_factory=list)  # for each output, the input that it grows from
    histories: list[History] = field(default_factory=list)


@dataclass
class _Route:
    """The blocks that a computed step called, and their stretches, for later steps to follow."""

    stops: list[_Stop] = field(default_factory=list)
    stretches: list[_Stretch] = field(default_factory=list)
    probe: tuple[int, bool] | None = None  # which output of the first blocks it is, and whether less their input


class StackPass:
    """Follows one call through a stack of blocks, and runs or skips each."""

    def __init__(self, cached: CachedCall, count: int) -> None:
        self._turn, self._policy, self._count = cached, cached.cache.policy, count
        self._known: _Route | None = cached.branch.memory
        self._route = _Route(probe=self._known and self._known.probe)
        self._first, self._last = self._count_always_run()
        self._end = (len(self._known.stops) if self._known else count) - self._last
        self._index = -1
        self._kind: Any = None
        self._inputs: list[Tensor | None] = []  # of the stretch that is running
        self._gains: dict[int, list[Tensor]] = {}  # by the start of each stretch
        self._nans: dict[_Blank, Tensor] = {}
        self._has_strayed = False

    def visit(self, block: BlockSkipper, rest: Rest, call: ForwardCall) -> Any:
        args, kwargs = call.args, call.kwargs
        self._index = index = self._index + 1
        if self._known and (index >= len(self._known.stops) or self._known.stops[index].block is not block):
            self._has_strayed = True
        is_between = self._first <= index < self._end
        if is_between and self._turn.skips and not self._has_strayed:
            return self._skip(args, kwargs)
        if index == 0 and self._first:
            self._inputs = [_main_input(args, kwargs).clone()]
        elif is_between:
            self._enter(block, args, kwargs)
        result = rest(call)
        leaves, structure = pytree.tree_flatten(result)
        self._route.stops.append(_Stop(block, structure, list(map(_blanked, leaves))))
        if index == self._first - 1:
            self._decide(self._probe(_values(leaves)))
        elif is_between:
            self._leave(_values(leaves))
        return result

    def finish(self, result: Any) -> bool:
        """Records a computed step, or checks a skipped one. Returns whether the result is sound."""
        cached, route, known = self._turn, self._route, self._known
        is_as_before = known is not None and not self._has_strayed and self._index == len(known.stops) - 1
        if cached.skips:
            if not is_as_before:
                return False
            is_finite = all(flags.read(*(value.isfinite().all() for value in _values(pytree.tree_leaves(result)))))
            if cached.cache.total([float(not is_finite)])[0]:
                cached.cache.turn_off(
                    "a skipped step gave a result that is not finite. The model uses its blocks' outputs beside "
                    "passing them on, or its values overflow"
                )
            return is_finite
        if known is not None and not is_as_before:
            cached.branch.memory = cached.branch.probe = None  # The next step learns the new way.
            return True
        if not route.stretches or self._index + 1 - self._last != self._end:
            route.stretches, cached.branch.probe = [], None  # Only now is it known where the last blocks begin.
        for stretch in route.stretches:
            gains = self._gains[stretch.start]
            stretch.histories = stretch.histories or [History(self._policy.order) for _ in gains]
            for history, gain in zip(stretch.histories, gains, strict=True):
                history.add(cached.time, gain)
        cached.branch.memory = route
        return True

    def _count_always_run(self) -> tuple[int, int]:
        return self._policy.first_blocks, self._policy.last_blocks

    def _decide(self, probe: Tensor) -> None:
        cached, last = self._turn, self._turn.branch.probe
        measures = None
        if cached.may_skip and last is not None and last.shape == probe.shape:
            measures = cached.read(*l1_norms(probe - last, last))
            if measures is None:  # The way is learnt anew.
                self._known, self._has_strayed, self._end = None, False, self._count - self._last
        cached.decide(measures)
        if not cached.skips:
            cached.branch.probe = probe

    def _probe(self, outputs: list[Tensor]) -> Tensor:
        (start,) = self._inputs
        assert start is not None
        if self._route.probe is None:
            nearest = _nearest(start, outputs)
            self._route.probe = (nearest or 0, nearest is not None)
        place, is_gain = self._route.probe
        return outputs[place] - start if is_gain else outputs[place].clone()

    def _starts_stretch(self, block: BlockSkipper, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        earlier, self._kind = self._kind, (block.stack, _main_input(args, kwargs).shape)
        return earlier != self._kind and len(self._route.stretches) < _MOST_STRETCHES

    def _bases_among(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor | None]:
        rank = _main_input(args, kwargs).ndim
        return [value if value.ndim == rank else None for value in _values(pytree.tree_leaves((args, kwargs)))]

    def _known_stretch(self) -> _Stretch | None:
        stretches = self._known.stretches if self._known and not self._has_strayed else ()
        return next((stretch for stretch in stretches if stretch.start <= self._index <= stretch.end), None)

    def _enter(self, block: BlockSkipper, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        known = self._known_stretch()
        if not known and (name := _opaque_argument(args, kwargs)):
            self._turn.cache.turn_off(f"its blocks are given a {name}, which a skipped one might have written to")
        if known.start == self._index if known else self._starts_stretch(block, args, kwargs):
            self._route.stretches.append(known or _Stretch(self._index))
            # Copies, since a block or the code round it may work in place.
            self._inputs = [None if base is None else base.clone() for base in self._bases_among(args, kwargs)]

    def _leave(self, outputs: list[Tensor]) -> None:
        if self._has_strayed:
            return
        stretch = self._route.stretches[-1]
        if not stretch.histories:  # Any block may turn out to be its last.
            stretch.end, stretch.bases = self._index, [_nearest(output, self._inputs) for output in outputs]
        if stretch.end == self._index:
            pairs = zip(outputs, _chosen(self._inputs, stretch.bases), strict=True)
            self._gains[stretch.start] = [output.clone() if base is None else output - base for output, base in pairs]

    def _skip(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        stretch = self._known_stretch()
        assert self._known is not None and stretch is not None
        if self._index == stretch.start:
            self._inputs = self._bases_among(args, kwargs)
        stop = self._known.stops[self._index]
        if self._index == stretch.end:
            pairs = zip(stretch.histories, _chosen(self._inputs, stretch.bases), strict=True)
            values = (history.predict(self._turn.time, base) for history, base in pairs)
        else:
            values = (self._nan(leaf) for leaf in stop.leaves if isinstance(leaf, _Blank))
        leaves = [next(values) if isinstance(leaf, _Blank) else leaf for leaf in stop.leaves]
        return pytree.tree_unflatten(leaves, stop.structure)

    def _nan(self, blank: _Blank) -> Tensor:
        if blank not in self._nans:
            self._nans[blank] = torch.full(blank.shape, math.nan, dtype=blank.dtype, device=blank.device)
        return self._nans[blank]


class UnetPass(StackPass):
    """Follows one call through the deep layers of a UNet that is not one graph. Those are one stretch, with no base."""

    def _count_always_run(self) -> tuple[int, int]:
        return 0, 0  # The layers that always run have no skipper.

    def _starts_stretch(self, block: BlockSkipper, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        return not self._route.stretches

    def _bases_among(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor | None]:
        return []


def _has_values(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.is_floating_point()


def _values(leaves: list[Any]) -> list[Tensor]:
    return list(filter(_has_values, leaves))


def _blanked(leaf: Any) -> Any:
    return _Blank(leaf.shape, leaf.dtype, leaf.device) if _has_values(leaf) else leaf


def _main_input(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    return next(filter(_has_values, pytree.tree_leaves((kwargs.get("hidden_states"), args, kwargs))))


def _opaque_argument(args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    leaves = pytree.tree_leaves((args, kwargs))
    return next((type(leaf).__name__ for leaf in leaves if not isinstance(leaf, (Tensor, torch.Size, *SCALARS))), None)


def _chosen(inputs: list[Tensor | None], places: list[int | None]) -> list[Tensor | None]:
    return [None if place is None else inputs[place] for place in places]


def _nearest(tensor: Tensor, others: list[Tensor] | list[Tensor | None]) -> int | None:
    """Which of the others is on the same residual stream. Only its values tell a picture from a prompt of its size."""
    alike = {
        place: each for place, each in enumerate(others) if each is not None and _blanked(each) == _blanked(tensor)
    }
    if len(alike) < 2:
        return next(iter(alike), None)
    flat = tensor.flatten().float()
    return max(alike, key=lambda place: float(torch.cosine_similarity(flat, alike[place].flatten().float(), dim=0)))
