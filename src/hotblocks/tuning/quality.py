"""How far pictures are from the exact ones."""

from __future__ import annotations

import math
from dataclasses import dataclass
from statistics import fmean

import numpy as np


@dataclass(frozen=True)
class Quality:
    errors: tuple[float, ...]  # each picture's mean squared error, in 8-bit levels. A video is one picture.

    @property
    def psnr(self) -> float:
        """The PSNR of the mean error. A mean of decibels would hide a bad picture, and can be infinite."""
        return decibels(fmean(self.errors))

    @property
    def worst_psnr(self) -> float:
        return decibels(max(self.errors))


def squared_errors(exact: np.ndarray, other: np.ndarray) -> list[float]:
    """The mean squared error of each of a batch of uint8 images or videos."""
    pairs = zip(exact, other, strict=True)
    return [float(np.square(np.subtract(a, b, dtype=np.int32)).mean(dtype=np.float64)) for a, b in pairs]


def decibels(error: float) -> float:
    return 10 * math.log10(255**2 / error) if error else math.inf


def spell(psnr: float) -> str:
    """A PSNR as text, rounded down so that a miss never reads as the bar itself."""
    return "identical" if psnr == math.inf else f"{math.floor(psnr * 10) / 10:.1f} dB"
