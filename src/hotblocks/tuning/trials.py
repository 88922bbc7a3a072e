"""A trial: one lossy setting, and its speed and quality against the exact pictures."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from statistics import fmean
from typing import Any

import numpy as np

from hotblocks.tuning.quality import Quality, spell, squared_errors

THRESHOLD, PRESET, GIVEN = "threshold", "preset", "given"
INTERVAL, FEWER_STEPS, QUANTISED = "interval", "fewer steps", "quantised"
MOST_SHOWN = 8


@dataclass(frozen=True)
class Setting:
    """The lossy settings of one trial. With none set, the run is exact."""

    step_cache: str | None = None
    quantize: str | None = None
    steps: int | None = None

    def __str__(self) -> str:
        flags = [f"--{name.replace('_', '-')} {value}" for name, value in asdict(self).items() if value is not None]
        return " ".join(flags) or "exact"


EXACT = Setting()


@dataclass(frozen=True)
class SeededPrompt:
    """The prompt and the seed of one call of the pipeline."""

    prompt: str | None
    seed: int


@dataclass(frozen=True)
class TimedBatch:
    """What one call of the pipeline made, and what it cost."""

    pixels: np.ndarray  # uint8: a batch of images or videos
    seconds: float
    computed: float  # calls of the denoiser that ran in full, as a share of the exact run's


Make = Callable[[Setting, SeededPrompt], TimedBatch]


@dataclass(frozen=True)
class Sample:
    """A picture that is kept for the contact sheet."""

    case: SeededPrompt
    index: int
    error: float
    exact: np.ndarray
    pixels: np.ndarray


@dataclass
class Trial:
    """What was measured of one setting, over several calls."""

    series: str
    setting: Setting
    cases: list[SeededPrompt] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    exact_seconds: list[float] = field(default_factory=list)
    errors: list[float] = field(default_factory=list)
    shares: list[float] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)
    failure: str | None = None

    def add(self, case: SeededPrompt, exact: TimedBatch, made: TimedBatch, *, keep_worst: bool = False) -> None:
        errors = squared_errors(exact.pixels, made.pixels)
        self.cases.append(case)
        self.seconds.append(made.seconds)
        self.exact_seconds.append(exact.seconds)
        self.shares.append(made.computed)
        self.errors += errors
        self.samples += [
            Sample(case, index, error, _still(exact.pixels[index]), _still(made.pixels[index]))
            for index, error in enumerate(errors)
        ]
        if keep_worst:
            self.samples.sort(key=lambda sample: -sample.error)
        del self.samples[MOST_SHOWN:]

    @property
    def psnr(self) -> float:
        return -math.inf if self.failure else Quality(tuple(self.errors)).psnr

    @property
    def worst_psnr(self) -> float:
        return Quality(tuple(self.errors)).worst_psnr

    @property
    def speedup(self) -> float:
        return sum(self.exact_seconds) / sum(self.seconds)

    @property
    def computed(self) -> float:
        return fmean(self.shares)

    def summary(self) -> str:
        if self.failure:
            return f"failed: {self.failure}"
        worst = f" (worst picture {spell(self.worst_psnr)})" * (len(self.errors) > 1 and any(self.errors))
        return f"{self.speedup:.2f}x, {spell(self.psnr)}{worst}, {self.computed:.0%} of steps computed"

    def to_dict(self) -> dict[str, Any]:
        about = {"series": self.series, **asdict(self.setting), "failure": self.failure}
        if self.failure:
            return about
        return {
            **about,
            "speedup": self.speedup,
            "psnr": _finite(self.psnr),
            "worst_psnr": _finite(self.worst_psnr),
            "mse": fmean(self.errors),
            "pictures": len(self.errors),
            "computed": self.computed,
            "seeds": [case.seed for case in self.cases],
            "seconds": self.seconds,
            "exact_seconds": self.exact_seconds,
        }


def _still(picture: np.ndarray) -> np.ndarray:
    """An image, or a video's middle frame. A copy, so that the batch can be freed."""
    return (picture[len(picture) // 2] if picture.ndim == 4 else picture).copy()


def _finite(psnr: float) -> float | None:
    """The PSNR for JSON, which has no infinity."""
    return psnr if math.isfinite(psnr) else None
