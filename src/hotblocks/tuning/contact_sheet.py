"""The contact sheet: each trial's pictures under the exact ones."""

from __future__ import annotations

import textwrap
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from hotblocks.tuning.confirming import Confirmation
from hotblocks.tuning.figures import DPI, PLAIN, save, shortened
from hotblocks.tuning.quality import decibels, spell
from hotblocks.tuning.trials import Sample, Trial

_GAIN = 8  # of a difference, which would otherwise look black
_LEAST_SIDE, _MOST_SIDE = 128, 384
_MOST_TRIALS = 24
# In pixels.
_LABEL, _CAPTION, _GAP, _TITLE = 250, 30, 6, 40


@dataclass(frozen=True)
class _Row:
    label: str
    cells: list[tuple[np.ndarray, str]]


def draw_contact_sheet(path: Path, title: str, trials: list[Trial], verdict: Confirmation) -> None:
    rows = [*_chosen_rows(verdict.chosen), *_search_rows(trials)]
    width, height = _cell_size(rows[0].cells[0][0]) if rows else (0, 0)
    columns = max((len(row.cells) for row in rows), default=0)
    total = max(_LABEL + columns * (width + _GAP), 900), _TITLE + len(rows) * (height + _CAPTION) + _GAP
    figure = Figure(figsize=(total[0] / DPI, total[1] / DPI), dpi=DPI)

    def write(left: float, top: float, text: str, size: int, anchor: str) -> None:
        figure.text(left / total[0], 1 - top / total[1], text, fontsize=size, va=anchor, color="black", **PLAIN)

    write(_GAP, _TITLE / 2, shortened(title, total[0] // 9), 11, "center")
    for place, row in enumerate(rows):
        top = _TITLE + place * (height + _CAPTION) + _CAPTION
        lines = [part for line in row.label.splitlines() for part in _wrapped(line)]
        write(_GAP, top + height / 2, "\n".join(lines), 9, "center")
        for column, (pixels, caption) in enumerate(row.cells):
            left = _LABEL + column * (width + _GAP)
            figure.figimage(_resized(pixels, width, height), left, total[1] - top - height, origin="upper")
            write(left, top - 2, "\n".join(shortened(line, width // 6) for line in caption.split("\n", 1)), 7, "bottom")
    save(figure, path)


def _chosen_rows(chosen: Trial | None) -> list[_Row]:
    if chosen is None:
        return []
    differences = [np.abs(np.subtract(each.exact, each.pixels, dtype=np.int32)) * _GAIN for each in chosen.samples]
    return [
        _exact_row("Exact, on fresh seeds.\nThe pictures that changed most come first.", chosen.samples),
        _trial_row("Chosen: ", chosen),
        _Row(f"The difference, times {_GAIN}", [(each.clip(0, 255).astype(np.uint8), "") for each in differences]),
    ]


def _search_rows(trials: list[Trial]) -> list[_Row]:
    sound = sorted((trial for trial in trials if not trial.failure), key=lambda trial: -trial.psnr)
    if not sound:
        return []
    shown = sound[:: -(-len(sound) // _MOST_TRIALS)]
    return [_exact_row("Exact, on the search's seeds", sound[0].samples), *(_trial_row("", trial) for trial in shown)]


def _exact_row(label: str, samples: list[Sample]) -> _Row:
    captions = [f"seed {each.case.seed}, no. {each.index}\n{each.case.prompt or ''}".strip() for each in samples]
    return _Row(label, [(each.exact, caption) for each, caption in zip(samples, captions, strict=True)])


def _trial_row(prefix: str, trial: Trial) -> _Row:
    label = f"{prefix}{trial.speedup:.2f}x, {spell(trial.psnr)}\n{trial.setting}"
    return _Row(label, [(each.pixels, spell(decibels(each.error))) for each in trial.samples])


def _cell_size(pixels: np.ndarray) -> tuple[int, int]:
    height, width = pixels.shape[:2]
    side = max(height, width)
    scale = -(-_LEAST_SIDE // side) if side < _LEAST_SIDE else min(_MOST_SIDE / side, 1)
    return max(round(width * scale), 1), max(round(height * scale), 1)


def _resized(pixels: np.ndarray, width: int, height: int) -> np.ndarray:
    image = Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels).convert("RGB")
    method = Image.Resampling.NEAREST if width >= image.width else Image.Resampling.LANCZOS
    return np.asarray(image.resize((width, height), method))


def _wrapped(line: str) -> list[str]:
    """A label's lines. A setting may break after a comma, but gains no space there, so it can be typed as shown."""
    parts = textwrap.wrap(line.replace(",", ", "), 34, break_on_hyphens=False)
    return [part.replace(", ", ",") for part in parts]
