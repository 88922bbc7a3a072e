"""What every benchmark does to time its peers fairly: wait for the device, take turns, and divide within a round."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import TypeVar

import torch

Turn = TypeVar("Turn")


def now(device: torch.device) -> float:
    """The clock's reading once `device` has finished its queued work."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()


def rotated(turns: Sequence[Turn], round_index: int) -> list[Turn]:
    """The order of one round's turns. It moves on each round, so that no turn always has the same place."""
    return [turns[(round_index + place) % len(turns)] for place in range(len(turns))]


def speedups(own_seconds: Sequence[float], their_seconds: Sequence[float]) -> list[float]:
    """Their time over our own, for each round. A machine's speed drifts, so only times of one round are divided."""
    return [theirs / own for own, theirs in zip(own_seconds, their_seconds, strict=True)]
