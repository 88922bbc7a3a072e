"""A tensor's values at the last few computed steps, and the polynomial through them."""

from __future__ import annotations

from torch import Tensor


class History:
    """In Newton's form, whose terms shrink. Weighting the values themselves would magnify half precision's rounding."""

    def __init__(self, order: int) -> None:
        self._order = order
        self._steps: list[int] = []  # the latest first
        self._differences: list[Tensor] = []

    def add(self, step: int, value: Tensor) -> None:
        """It keeps `value`, so nobody else may write to that."""
        differences = [value]
        for earlier, difference in list(zip(self._steps, self._differences, strict=True))[: self._order]:
            differences.append((differences[-1] - difference).div_(step - earlier))
        self._steps, self._differences = [step, *self._steps[: self._order]], differences

    def predict(self, step: int, base: Tensor | None = None) -> Tensor:
        """A new tensor: the value expected at `step`, on top of `base`."""
        latest, *differences = self._differences
        result, factor = latest.clone() if base is None else base + latest, 1
        for earlier, difference in zip(self._steps, differences, strict=False):
            factor *= step - earlier
            result.add_(difference, alpha=factor)
        return result
