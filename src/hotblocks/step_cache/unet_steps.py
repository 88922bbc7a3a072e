"""When a UNet skips a step, and what it returns if none of its layers run.

Its first layer is linear, so the input shows the change as well as that would. Time is measured by how far the input
has moved, which differs eightyfold between a picture's first and last steps. On the trained DDPM model, extrapolating
the result against that distance, rather than against the step's number, is worth about 4 dB.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hotblocks._torch import pytree
from hotblocks.model.chain import ForwardCall, Rest
from hotblocks.step_cache.cache import CachedCall, l1_norms
from hotblocks.step_cache.history import History
from hotblocks.step_cache.steps import StepReader

# Makes a threshold skip about as large a share of a UNet's steps as it is usual to skip of a transformer's.
_SCALE = 5


@dataclass
class _Path:
    """How far a UNet's input has moved during one picture."""

    origin: Tensor
    latest: Tensor
    length: float = 0.0
    length_when_computed: float = 0.0


class UnetStepReader(StepReader):
    """A `StepReader` that decides by a UNet's input, and can answer a call without running any layer."""

    def attempt(self, cached: CachedCall | None, rest: Rest, call: ForwardCall) -> tuple[bool, Any]:
        if cached is None:
            return super().attempt(cached, rest, call)
        sample = (call.args[0] if call.args else call.kwargs[self._names[0]]).clone()
        _decide(cached, sample)
        if self.cache.policy.last_blocks:
            return super().attempt(cached, rest, call)
        forecast = cached.branch.memory = cached.branch.memory or _Forecast(self.cache.policy.order)
        if cached.skips:
            return True, forecast.predict(cached.time, sample)
        _, result = super().attempt(cached, rest, call)
        return True, forecast.add(cached.time, sample, result)


def _decide(cached: CachedCall, sample: Tensor) -> None:
    path = cached.branch.probe
    norms = path and cached.read(*l1_norms(sample - path.latest, sample - path.origin, sample))
    if not norms:
        cached.branch.probe, cached.time = _Path(sample, sample), 0.0
        cached.decide(None)
        return
    moved, progress, size = norms
    # By the element, so that half precision can hold a value over a length.
    path.latest, path.length = sample, path.length + moved / sample.numel()
    change = (path.length - path.length_when_computed) * sample.numel()
    # Early on, the input hardly changes, but what it has gained of the picture does. Late, it is the other way round.
    relative = change and sum(change / each if each else float("inf") for each in (progress, size))
    cached.decide((relative, _SCALE))
    cached.time = path.length
    if not cached.skips:
        path.length_when_computed = path.length


class _Forecast:
    """Predicts a UNet's result. It follows the input, or an error there would grow over the skipped steps.

    A computed step shows how far off the skipped ones were. A sampler adds its steps up, so adding what they lacked to
    this one brings the picture back to its course. On the trained DDPM model that is worth 3 to 6 dB.
    """

    def __init__(self, order: int) -> None:
        self._samples, self._outputs = History(order), History(order)
        self._response: Tensor | None = None
        self._skipped: list[float] = []  # their times, since the last computed step

    def add(self, time: float, sample: Tensor, result: Any) -> Any:
        """Returns the result, with amends for the steps that were skipped before it."""
        (output, *self._others), self._structure = pytree.tree_flatten(result)
        self._dtype, wide = output.dtype, torch.promote_types(output.dtype, torch.float32)
        output, sample = output.to(wide, copy=True), sample.to(wide)
        if lack := sum(self._outputs.relative_error(earlier, time) for earlier in self._skipped):
            result = self._as_result(output + lack * (output - self._expected(time, sample)))
        self._skipped.clear()
        self._outputs.add(time, output)
        if output.shape == sample.shape:
            self._samples.add(time, sample)
            self._response = (output * sample).sum() / sample.square().sum().clamp(min=torch.finfo(wide).tiny)
        return result

    def predict(self, time: float, sample: Tensor) -> Any:
        self._skipped.append(time)
        return self._as_result(self._expected(time, sample))

    def _expected(self, time: float, sample: Tensor) -> Tensor:
        followed = None if self._response is None else self._response * (sample - self._samples.predict(time))
        return self._outputs.predict(time, followed)

    def _as_result(self, output: Tensor) -> Any:
        return pytree.tree_unflatten([output.to(self._dtype), *self._others], self._structure)
