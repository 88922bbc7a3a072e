"""The plot of speed against quality."""

from __future__ import annotations

import math
from collections.abc import Callable
from itertools import cycle
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from hotblocks.step_cache_settings import StepCacheSettings
from hotblocks.tuning.confirming import Confirmation
from hotblocks.tuning.figures import PLAIN, save, shortened
from hotblocks.tuning.trials import FEWER_STEPS, GIVEN, INTERVAL, PRESET, QUANTISED, THRESHOLD, Trial

# Each has its own marker too, so that the plot reads without colour.
_STYLES: dict[str, dict[str, Any]] = {
    THRESHOLD: {"label": "step cache, by threshold", "color": "#0072b2", "marker": "o"},
    PRESET: {"label": "step cache, presets", "color": "#56b4e9", "marker": "D", "linestyle": ""},
    GIVEN: {"label": "step cache, as given", "color": "#666666", "marker": "P", "linestyle": ""},
    INTERVAL: {"label": "fixed interval", "color": "#e69f00", "marker": "s"},
    FEWER_STEPS: {"label": "fewer steps", "color": "#cc79a7", "marker": "^"},
    QUANTISED: {"label": "quantised", "color": "#009e73", "marker": "v"},
}
_VARIANT_LOOKS: tuple[dict[str, Any], ...] = (
    {},
    {"markerfacecolor": "white", "linestyle": "-."},
    {"marker": "X", "linestyle": ":"},
)
_ABOVE_THE_REST = 5  # in dB: where identical pictures are drawn


def draw_plot(path: Path, title: str, bar: float, trials: list[Trial], verdict: Confirmation) -> None:
    """Draw quality against measured speed, and against steps computed, which the machine's drift cannot move."""
    trials = [trial for trial in trials if not trial.failure]
    checks = [check for check in verdict.confirmations if not check.failure]
    values = [trial.psnr for trial in trials + checks]
    top = max([bar, *filter(math.isfinite, values)]) + _ABOVE_THE_REST
    figure = Figure(figsize=(13, 6), layout="constrained")
    figure.suptitle(shortened(title, 130), **PLAIN)
    panels: dict[str, Callable[[Trial], float]] = {
        "Measured speed-up over the exact run": lambda trial: trial.speedup,
        "Steps of the exact run for each step computed": lambda trial: 1 / trial.computed,
    }
    for axes, (name, speed) in zip(figure.subplots(1, 2, sharey=True), panels.items(), strict=True):
        axes.axhline(bar, color="black", linestyle="--", linewidth=1, label=f"--min-psnr {bar:g}")
        if math.inf in values:
            axes.axhline(top, color="grey", linestyle=":", linewidth=1, label="identical pictures")
        _draw_series(axes, trials, speed, top)
        for check in checks:
            label, fill = ("chosen, on fresh seeds", "#d55e00") if check is verdict.chosen else ("on fresh seeds", "w")
            point = speed(check), min(check.psnr, top)
            axes.plot(*point, "*", markersize=15, color="#d55e00", markerfacecolor=fill, label=label)
            _annotate(axes, _tag(check), point, "#d55e00", below=True)
        axes.set_xlabel(name)
        axes.margins(0.08)
        axes.grid(alpha=0.25)
    first = figure.axes[0]
    first.set_ylabel("PSNR against the exact pictures (dB)")
    handles = {label: handle for handle, label in zip(*first.get_legend_handles_labels(), strict=True)}
    figure.legend(handles.values(), handles.keys(), loc="outside lower center", ncols=4, frameon=False)
    save(figure, path)


def _draw_series(axes: Any, trials: list[Trial], speed: Callable[[Trial], float], top: float) -> None:
    for series, style in _STYLES.items():
        members = [trial for trial in trials if trial.series == series]
        members.sort(key=lambda trial: (-trial.computed, -trial.psnr))
        lines: dict[str, list[Trial]] = {}
        for trial in members:
            lines.setdefault(_variant(trial) if series == THRESHOLD else "", []).append(trial)
        for variant, look in zip(sorted(lines), cycle(_VARIANT_LOOKS)):
            line = lines[variant]
            points = [(speed(trial), min(trial.psnr, top)) for trial in line]
            axes.plot(*zip(*points, strict=True), **{**style, **look, "label": style["label"] + variant})
            for trial, point in zip(line, points, strict=True):
                _annotate(axes, _tag(trial), point, style["color"])


def _annotate(axes: Any, text: str, point: tuple[float, float], colour: str, *, below: bool = False) -> None:
    if any(other.xy == point and other.get_color() == colour for other in axes.texts):
        return  # Close thresholds often skip the very same steps.
    offset = (6, -13 if below else 5)
    axes.annotate(text, point, xytext=offset, textcoords="offset points", fontsize=8, color=colour, **PLAIN)


def _variant(trial: Trial) -> str:
    """The part of a label that tells a trial's curve from the other curves of thresholds."""
    cache = StepCacheSettings.parse(trial.setting.step_cache or 0)
    return f", order={cache.order}" + ("" if cache.last_blocks is None else f", last_blocks={cache.last_blocks}")


def _tag(trial: Trial) -> str:
    setting = trial.setting
    if setting.step_cache is None:
        return setting.quantize or f"{setting.steps} steps"
    cache = StepCacheSettings.parse(setting.step_cache)
    if trial.series == INTERVAL:
        return f"1 in {(cache.max_in_a_row or 0) + 1}"
    return " + ".join(filter(None, (setting.quantize, str(cache.threshold))))
