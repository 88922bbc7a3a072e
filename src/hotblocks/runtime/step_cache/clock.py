"""Tells which picture, step and guidance branch a call of the denoiser belongs to.

Pipelines do not say. Calls at one timestep are its branches, in order. Another picture begins when the scheduler has
been given new timesteps, or when time turns back.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor


class Clock:
    """Of one picture."""

    def __init__(self, scheduler: Any, timestep: float) -> None:
        self._timesteps = getattr(scheduler, "timesteps", None)
        self._timestep = timestep
        self._is_rising: bool | None = None  # Most models count down to the finished picture, and some count up.
        self.step = self.branch = 0

    def advance(self, scheduler: Any, timestep: float) -> bool:
        """False if the call is of another picture."""
        if getattr(scheduler, "timesteps", None) is not self._timesteps:
            return False
        if timestep == self._timestep:
            self.branch += 1
            return True
        is_rising = timestep > self._timestep
        if self._is_rising not in (None, is_rising):
            return False
        self._timestep, self._is_rising, self.step, self.branch = timestep, is_rising, self.step + 1, 0
        return True

    def is_last_step(self, scheduler: Any) -> bool:
        timesteps = self._timesteps
        if not isinstance(timesteps, Tensor) or timesteps.ndim != 1 or not len(timesteps):
            return False
        if (index := getattr(scheduler, "step_index", None)) is not None:
            return bool(index == len(timesteps) - 1)
        return self._timestep == float(timesteps[-1])
