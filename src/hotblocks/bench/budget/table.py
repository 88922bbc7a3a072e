"""The comparison as text for people."""

from __future__ import annotations

from hotblocks.bench.budget.results import BudgetRow
from hotblocks.bench.results import Results
from hotblocks.bench.table import Column, grid, heading
from hotblocks.byte_sizes import format_size


def _mebibytes(count: float) -> str:
    return f"{count / 2**20:.0f}"


def _verdict(holds: bool) -> str:
    return "yes" if holds else "NO"


_SECONDS, _RATIO = "{:.3f}".format, "{:.2f}x".format
_STEP: tuple[Column, ...] = (("step s", "step_seconds", _SECONDS), ("x resident", "ratio_to_resident", _RATIO))
_ON_CPU: tuple[Column, ...] = (
    ("uncached s", "uncached_step_seconds", _SECONDS),
    ("x resident", "uncached_ratio_to_resident", _RATIO),
    ("from disk MiB", "uncached_disk_bytes", _mebibytes),
    ("uncached wait s", "uncached_wait_seconds", _SECONDS),
)
_ON_GPU: tuple[Column, ...] = (
    ("link limit s", "link_limit_seconds", _SECONDS),
    ("device MiB", "peak_device_bytes", _mebibytes),
    ("RSS x checkpoint", "rss_over_checkpoint", _RATIO),
)
_REST: tuple[Column, ...] = (
    ("peak RSS MiB", "peak_rss_bytes", _mebibytes),
    ("weights MiB", "peak_weight_bytes", _mebibytes),
    ("moved MiB", "bytes_moved_per_step", _mebibytes),
    ("equals resident", "equals_resident", _verdict),
    ("matches eager", "matches_eager", _verdict),
)


def render_budget(results: Results[BudgetRow]) -> str:
    settings, rate = results.settings, results.machine["link_bytes_per_second"]
    sizes = f"budget {format_size(settings['budget_bytes'])}, checkpoint {format_size(settings['checkpoint_bytes'])}"
    if rate:
        sizes += f", pinned host-to-device copies at {rate / 1e9:.1f} GB/s"
    columns = (*_STEP, ("wait s", "wait_seconds", _SECONDS), *(_ON_GPU if rate else _ON_CPU), *_REST)
    notes = [*(f"{row.peer}: {row.note}" for row in results.rows if row.note), *settings["notes"]]
    notes.append("Ratios are of step times in the same round: below 1 is faster than resident.")
    notes.append("Peak RSS is over that of the imports, with loading included, from warm caches.")
    return "\n".join([*heading(results), sizes, "", *grid(results.rows, columns), "", *notes])
