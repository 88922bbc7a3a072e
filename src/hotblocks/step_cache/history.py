"""A tensor's values at the last few computed steps, and the polynomial through them."""

from __future__ import annotations

import math

from torch import Tensor


class History:
    """Extrapolates a tensor from its latest values.

    It uses Newton's form, whose terms shrink. Weighting the values themselves would magnify half precision's rounding.
    """

    def __init__(self, order: int) -> None:
        self._order = order
        self._times: list[float] = []  # the latest first
        self._differences: list[Tensor] = []
        self._unit = 1.0  # of time: the latest interval. Divided by a UNet's own, which are tiny, fp16 would overflow.

    def add(self, time: float, value: Tensor) -> None:
        """Records the value at `time`. It keeps `value`, so nobody else may write to that."""
        kept = 0 if time in self._times else self._order
        differences, times = [value], self._times[:kept]
        unit = time - times[0] if times else 1.0
        for power, (earlier, difference) in enumerate(zip(times, self._differences, strict=False)):
            change = differences[-1].sub(difference, alpha=(unit / self._unit) ** power)
            differences.append(change.mul_(unit / (time - earlier)) if power else change)
        self._times, self._differences, self._unit = [time, *times], differences, unit

    def predict(self, time: float, base: Tensor | None = None) -> Tensor:
        """A new tensor: the value expected at `time`, on top of `base`."""
        latest, *differences = self._differences
        result, factor = latest.clone() if base is None else base + latest, 1.0
        for earlier, difference in zip(self._times, differences, strict=False):
            factor *= (time - earlier) / self._unit
            result.add_(difference, alpha=factor)
        return result

    def relative_error(self, time: float, later: float) -> float:
        """The prediction's error at `time`, as a share of that at `later`. Both are mostly the first term left out."""
        if later in self._times:
            return 0.0
        return math.prod((time - known) / (later - known) for known in self._times)
