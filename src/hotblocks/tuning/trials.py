"""What is tried, and what is measured of it."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from statistics import fmean
from typing import Any

import numpy as np

from hotblocks.step_cache_settings import StepCacheSettings
from hotblocks.tuning.quality import Quality, spell, squared_errors

THRESHOLD, PRESET, GIVEN = "threshold", "preset", "given"
INTERVAL, FEWER_STEPS, QUANTISED = "interval", "fewer steps", "quantised"
ANY_CHANGE = 1e6  # as a threshold
MOST_SHOWN = 8


@dataclass(frozen=True)
class Setting:
    """With nothing set, it is exact."""

    step_cache: str | None = None
    quantize: str | None = None
    steps: int | None = None

    def __str__(self) -> str:
        flags = [f"--{name.replace('_', '-')} {value}" for name, value in asdict(self).items() if value is not None]
        return " ".join(flags) or "exact"


EXACT = Setting()


@dataclass(frozen=True)
class Shot:
    """One call of the pipeline, which makes a batch."""

    prompt: str | None
    seed: int


@dataclass(frozen=True)
class Made:
    pixels: np.ndarray  # uint8: a batch of images or videos
    seconds: float
    computed: float  # calls of the denoiser that ran in full, as a share of the exact run's


Make = Callable[[Setting, Shot], Made]


@dataclass(frozen=True)
class Sample:
    """A picture that is kept for the contact sheet."""

    shot: Shot
    index: int
    error: float
    exact: np.ndarray
    pixels: np.ndarray


@dataclass
class Trial:
    series: str
    setting: Setting
    shots: list[Shot] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    exact_seconds: list[float] = field(default_factory=list)
    errors: list[float] = field(default_factory=list)
    shares: list[float] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)
    failure: str | None = None

    def add(self, shot: Shot, exact: Made, made: Made, *, keep_worst: bool = False) -> None:
        errors = squared_errors(exact.pixels, made.pixels)
        self.shots.append(shot)
        self.seconds.append(made.seconds)
        self.exact_seconds.append(exact.seconds)
        self.shares.append(made.computed)
        self.errors += errors
        self.samples += [
            Sample(shot, index, error, _still(exact.pixels[index]), _still(made.pixels[index]))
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
            "seeds": [shot.seed for shot in self.shots],
            "seconds": self.seconds,
            "exact_seconds": self.exact_seconds,
        }


def skipping_at_once(settings: StepCacheSettings) -> StepCacheSettings:
    """So that a call of a few steps needs every graph that a real one does."""
    return replace(settings, threshold=ANY_CHANGE, warmup_steps=1, max_in_a_row=None, max_skipped=None)


def _still(picture: np.ndarray) -> np.ndarray:
    """An image, or a video's middle frame. A copy, so that the batch can be freed."""
    return (picture[len(picture) // 2] if picture.ndim == 4 else picture).copy()


def _finite(psnr: float) -> float | None:
    """JSON has no infinity."""
    return psnr if math.isfinite(psnr) else None
