"""Finding the boldest setting of each kind that keeps the quality, in few trials."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from hotblocks.errors import HotblocksError
from hotblocks.generation.warming import ANY_CHANGE
from hotblocks.step_cache_settings import PRESETS, StepCacheSettings
from hotblocks.tuning.trials import (
    EXACT,
    FEWER_STEPS,
    GIVEN,
    INTERVAL,
    PRESET,
    QUANTISED,
    THRESHOLD,
    Make,
    SeededPrompt,
    Setting,
    Trial,
)

QUANTISED_TRIALS = 3
_FIRST_THRESHOLD, _LEAST_THRESHOLD, _MOST_THRESHOLD = 0.12, 0.002, 4.0
_MARGIN = 0.5  # in dB. Other seeds will miss a bar that the search only just met.
_DECIBELS_A_DOUBLING = 8  # a first guess, until there are trials on both sides of the bar
_CLOSE_ENOUGH = 1.05
_DEFAULT_ORDER = 1
_WORTH_OF_OUTER_LAYERS = 2  # in dB. Leaving them out gains about a quarter in speed, as a threshold would for this.


@dataclass(frozen=True)
class SearchSpace:
    """The settings that a search may try, and how many trials it has."""

    trials: int
    steps: int | None  # of the exact run, if the pipeline takes a number
    least_steps: int | None  # None if fewer are not to be tried
    step_cache: str | None = None  # the user's: it is tried, and the search keeps all of it but the threshold
    quantize: str | None = None
    is_unet: bool = False


class SettingSearch:
    """Runs trials against the exact pictures, and keeps them. `bar` is always the least PSNR to keep, in dB."""

    def __init__(
        self, make: Make, cases: Sequence[SeededPrompt], scope: SearchSpace, say: Callable[[str], None]
    ) -> None:
        self._make, self._scope, self._say = make, scope, say
        self.exact = {case: make(EXACT, case) for case in cases}
        self.trials: list[Trial] = []
        self._base = StepCacheSettings.parse(scope.step_cache or _FIRST_THRESHOLD)
        self._open = [(name, value, loss) for name, value, loss in _variations(scope) if name not in self._base.given()]
        self._base = replace(self._base, **{"order": _DEFAULT_ORDER, **self._base.given()})
        self._thresholds: dict[Setting, dict[float, Trial]] = {}  # by all else that is set

    def explore(self, bar: float) -> None:
        scope = self._scope
        if scope.step_cache:
            self._try(PRESET if scope.step_cache in PRESETS else GIVEN, Setting(scope.step_cache))
        for preset in PRESETS:
            self._try(PRESET, Setting(preset))
        for_baseline = max(round(scope.trials / 5), 1)
        left = scope.trials - len(PRESETS) - for_baseline * (1 + (scope.least_steps is not None))
        self.refine(bar, min(left, 2))
        for variation in self._open[: max(left - 3, 0)]:
            self._consider(bar, *variation)
            left -= 1
        self.refine(bar, left - 2)
        self._try_baselines(bar, for_baseline)
        if scope.quantize and self._try(QUANTISED, Setting(quantize=scope.quantize)).psnr >= bar:
            self.refine(bar, QUANTISED_TRIALS - 1, scope.quantize)

    def refine(self, bar: float, count: int, quantize: str | None = None) -> None:
        """Try up to `count` more thresholds near the bar."""
        passing = [value for value, trial in self._tried_thresholds(None).items() if trial.psnr >= bar]
        tried, first = self._tried_thresholds(quantize), max(passing, default=_FIRST_THRESHOLD)
        for _ in range(count):
            guess = min(max(_next_boldness(tried, bar, first), _LEAST_THRESHOLD), _MOST_THRESHOLD)
            if any(max(guess / value, value / guess) < math.sqrt(_CLOSE_ENOUGH) for value in tried):
                return
            self._try_threshold(float(f"{guess:.3g}"), quantize)

    def best(self, bar: float, allowed: Callable[[Trial], bool] = lambda _: True) -> Trial | None:
        """The fastest trial that passes. Timings drift, so they decide only where neither plainly does less work."""
        passing = [trial for trial in self.trials if trial.psnr >= bar and allowed(trial)]
        passing = [trial for trial in passing if trial.computed < 1 or trial.setting.quantize]
        is_unet = self._scope.is_unet
        unbeaten = [trial for trial in passing if not any(_beats(other, trial, is_unet) for other in passing)]
        return max(unbeaten, key=lambda trial: trial.speedup, default=None)

    def _try(self, series: str, setting: Setting) -> Trial:
        if earlier := next((trial for trial in self.trials if trial.setting == setting), None):
            return earlier
        trial = Trial(series, setting)
        try:
            for case, exact in self.exact.items():
                trial.add(case, exact, self._make(setting, case))
        except HotblocksError as error:  # A bold setting may give NaNs, and a scheduler may need more steps.
            trial.failure = str(error)
        self.trials.append(trial)
        self._say(f"Trial {len(self.trials)}, {setting}: {trial.summary()}")
        return trial

    def _cache(self, threshold: float, **changes: int) -> str:
        return str(replace(self._base, threshold=threshold, **changes))

    def _tried_thresholds(self, quantize: str | None) -> dict[float, Trial]:
        return self._thresholds.setdefault(Setting(self._cache(0), quantize), {})

    def _try_threshold(self, threshold: float, quantize: str | None = None) -> Trial:
        trial = self._try(QUANTISED if quantize else THRESHOLD, Setting(self._cache(threshold), quantize))
        self._tried_thresholds(quantize)[threshold] = trial
        return trial

    def _consider(self, bar: float, name: str, value: Any, loss: float) -> None:
        """Try a change at a threshold already tried, and keep it unless it costs `loss` dB or more."""
        tried, before = self._tried_thresholds(None), self._base
        threshold = min(tried, key=lambda each: (abs(tried[each].psnr - bar), -each))
        self._base = replace(before, **{name: value})
        if self._try_threshold(threshold).psnr <= tried[threshold].psnr - loss:
            self._base = before

    def _try_baselines(self, bar: float, count: int) -> None:
        """Try fixed intervals and fewer steps, starting at the work of the best trial and moving towards the bar."""
        best, scope = self.best(bar), self._scope
        first = 1 / best.computed if best else 2
        intervals = range(2, max(scope.steps or 10, 2) + 1)
        # A UNet that is skipped whole makes up for a first stretch that it could not extrapolate.
        start = {"warmup_steps": self._base.warmup_steps or 1} if scope.is_unet and self._base.last_blocks == 0 else {}
        choices = {float(n): Setting(self._cache(ANY_CHANGE, max_in_a_row=n - 1, **start)) for n in intervals}
        self._try_among(INTERVAL, choices, bar, first, count)
        if scope.steps and scope.least_steps:
            choices = {scope.steps / steps: Setting(steps=steps) for steps in range(scope.least_steps, scope.steps)}
            self._try_among(FEWER_STEPS, choices, bar, first, count)

    def _try_among(self, series: str, choices: dict[float, Setting], bar: float, first: float, count: int) -> None:
        tried: dict[float, Trial] = {}
        for _ in range(count):
            passes, misses = _bracket(tried, bar)
            if not (between := [value for value in choices if (passes or 0) < value < (misses or math.inf)]):
                return
            guess = _next_boldness(tried, bar, first)
            nearest = min(between, key=lambda value: abs(math.log(value / guess)))
            tried[nearest] = self._try(series, choices[nearest])


def _variations(scope: SearchSpace) -> list[tuple[str, int, float]]:
    """Settings beside the threshold, each with a value to try and the decibels that it may cost."""
    return [*([("last_blocks", 0, _WORTH_OF_OUTER_LAYERS)] if scope.is_unet else []), ("order", 2, 0)]


def _bracket(tried: dict[float, Trial], bar: float) -> tuple[float | None, float | None]:
    """The boldest value that passed, and the next bolder one, which missed."""
    passes = max((value for value, trial in tried.items() if trial.psnr >= bar), default=None)
    return passes, min((value for value in tried if value > (passes or 0)), default=None)


def _next_boldness(tried: dict[float, Trial], bar: float, first: float) -> float:
    """Bisection on a log scale, leaning to where a straight line through the decibels meets the bar."""
    passes, misses = _bracket(tried, bar)
    aim = bar + _MARGIN
    if passes and misses:
        high, low = tried[passes].psnr, tried[misses].psnr
        share = (high - aim) / (high - low) if math.isfinite(high - low) else 0.5
        return passes * (misses / passes) ** min(max(share, 0.25), 0.75)
    if nearest := passes or misses:
        doublings = min(max(abs(tried[nearest].psnr - aim) / _DECIBELS_A_DOUBLING, 0.3), 1.6)
        return nearest * 2 ** (doublings if passes else -doublings)
    return first


def _beats(one: Trial, other: Trial, is_unet: bool) -> bool:
    """Whether `one` computes fewer steps than `other`, or as many for a closer picture, on no longer a schedule."""
    steps, others_steps = (trial.setting.steps or math.inf for trial in (one, other))
    if one.setting.quantize != other.setting.quantize or steps > others_steps:
        return False
    if is_unet and _skips_whole_unet(other) and not _skips_whole_unet(one):
        return False
    return (round(one.computed, 6), steps, -one.psnr) < (round(other.computed, 6), others_steps, -other.psnr)


def _skips_whole_unet(trial: Trial) -> bool:
    cache = trial.setting.step_cache
    return cache is not None and (cache in PRESETS or StepCacheSettings.parse(cache).last_blocks == 0)
