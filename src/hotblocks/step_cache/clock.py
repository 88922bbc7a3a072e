"""Tells which picture, step and guidance branch a call of the denoiser belongs to.

Pipelines do not say. Calls at one timestep are its branches, in order. Another picture begins when the scheduler has
been given new timesteps, or when time turns back.

A timestep on a GPU is not read where the scheduler's position tells as much. That is checked on the device.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from hotblocks.step_cache import flags
from hotblocks.step_cache.flags import Flag


class Clock:
    """Counts the steps and guidance branches of one picture, from `times`: the values of each call's timestep."""

    def __init__(self, scheduler: Any, times: list[Any]) -> None:
        self._timesteps = getattr(scheduler, "timesteps", None)
        self._timestep, self._position = _timestep(times), _position(scheduler, times)
        self._is_rising: Flag | None = None  # Most models count down to the finished picture, and some count up.
        self._last_branch = 0  # of the step before
        self.step = self.branch = 0
        self.doubt: Flag = False  # whether the latest call's timestep belies the scheduler

    def advance(self, scheduler: Any, times: list[Any]) -> bool:
        """Moves on to the next call. Returns False if that call belongs to another picture."""
        if getattr(scheduler, "timesteps", None) is not self._timesteps:
            return False
        timestep, position = _timestep(times), _position(scheduler, times)
        is_new, is_rising = timestep != self._timestep, timestep > self._timestep
        turns_back = self._is_rising is not None and is_rising != self._is_rising
        moved = None if position is None or self._position is None else position - self._position
        if moved == 1:
            self.doubt, is_new, turns_back = flags.either(timestep == self._timestep, turns_back), True, False
        elif moved == 0 and self.branch < self._last_branch:
            self.doubt, is_new = is_new, False
        else:
            self.doubt, is_new, turns_back = False, *flags.read(is_new, turns_back)
        self._position = position
        if not is_new:
            self.branch += 1
            return True
        self._timestep, self._is_rising, self._last_branch = timestep, is_rising, self.branch
        self.step, self.branch = self.step + 1, 0
        return not turns_back

    def is_last_step(self, scheduler: Any) -> bool:
        timesteps: Any = self._timesteps
        if not _is_schedule(timesteps):
            return False
        index = getattr(scheduler, "step_index", None)
        if (index := self._position if index is None else index) is not None:
            return bool(index == len(timesteps) - 1)
        last = timesteps[-1] if isinstance(self._timestep, Tensor) else float(timesteps[-1])
        return bool(self._timestep == last)


def _is_schedule(timesteps: Any) -> bool:
    return isinstance(timesteps, Tensor) and timesteps.ndim == 1 and len(timesteps) > 0


def _timestep(times: list[Any]) -> Any:
    """A call's largest time, since tokens that are given, such as a video's first frame, stay at zero."""
    largest = [torch.as_tensor(time).max() for time in times]
    return largest[0] if len(largest) == 1 and flags.is_far(largest[0]) else max(map(float, largest))


def _position(scheduler: Any, times: list[Any]) -> int | None:
    """The call's index in the scheduler's timesteps, if known and it saves a wait. Higher orders repeat timesteps."""
    time, timesteps = times[0], getattr(scheduler, "timesteps", None)
    if len(times) > 1 or not flags.is_far(time) or not _is_schedule(timesteps) or getattr(scheduler, "order", 1) != 1:
        return None
    assert timesteps is not None
    if hasattr(scheduler, "step_index"):
        index = scheduler.step_index or getattr(scheduler, "begin_index", None) or 0
        return index if isinstance(index, int) and index < len(timesteps) else None
    is_view = type(time) is Tensor and time.untyped_storage() is timesteps.untyped_storage()
    return int(time.storage_offset() - timesteps.storage_offset()) if is_view else None
