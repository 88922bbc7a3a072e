"""A tensor's values at the last few computed steps, and the polynomial through them."""

from __future__ import annotations

from torch import Tensor


class History:
    """In Newton's form, whose terms shrink. Weighting the values themselves would magnify half precision's rounding."""

    def __init__(self, order: int) -> None:
        self._order = order
        self._times: list[float] = []  # the latest first
        self._differences: list[Tensor] = []

    def add(self, time: float, value: Tensor) -> None:
        """It keeps `value`, so nobody else may write to that."""
        kept = 0 if time in self._times else self._order
        differences = [value]
        for earlier, difference in list(zip(self._times, self._differences, strict=True))[:kept]:
            differences.append((differences[-1] - difference).div_(time - earlier))
        self._times, self._differences = [time, *self._times[:kept]], differences

    def predict(self, time: float, base: Tensor | None = None) -> Tensor:
        """A new tensor: the value expected at `time`, on top of `base`."""
        latest, *differences = self._differences
        result, factor = latest.clone() if base is None else base + latest, 1.0
        for earlier, difference in zip(self._times, differences, strict=False):
            factor *= time - earlier
            result.add_(difference, alpha=factor)
        return result
