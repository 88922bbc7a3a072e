"""Prints the results of `bench --memory` as a Markdown table with notes."""

from __future__ import annotations

from hotblocks.bench.budget.results import BudgetRow
from hotblocks.bench.results import Results
from hotblocks.bench.table import Column, grid, heading, mebibytes, peer_notes, verdict
from hotblocks.byte_sizes import format_size

_SECONDS, _RATIO = "{:.3f}".format, "{:.2f}x".format
_STEP: tuple[Column, ...] = (("step s", "step_seconds", _SECONDS), ("x resident", "ratio_to_resident", _RATIO))
_ON_CPU: tuple[Column, ...] = (
    ("uncached s", "uncached_step_seconds", _SECONDS),
    ("x resident", "uncached_ratio_to_resident", _RATIO),
    ("from disk MiB", "uncached_disk_bytes", mebibytes),
    ("uncached wait s", "uncached_wait_seconds", _SECONDS),
)
_ON_GPU: tuple[Column, ...] = (
    ("link limit s", "link_limit_seconds", _SECONDS),
    ("device MiB", "peak_device_bytes", mebibytes),
    ("RSS x checkpoint", "rss_over_checkpoint", _RATIO),
)
_REST: tuple[Column, ...] = (
    ("peak RSS MiB", "peak_rss_bytes", mebibytes),
    ("weights MiB", "peak_weight_bytes", mebibytes),
    ("moved MiB", "bytes_moved_per_step", mebibytes),
    ("equals resident", "equals_resident", verdict),
    ("matches eager", "matches_eager", verdict),
)


def render_budget(results: Results[BudgetRow]) -> str:
    settings, rate = results.settings, results.machine["link_bytes_per_second"]
    sizes = f"budget {format_size(settings['budget_bytes'])}, checkpoint {format_size(settings['checkpoint_bytes'])}"
    if rate:
        sizes += f", pinned host-to-device copies at {rate / 1e9:.1f} GB/s"
    columns = (*_STEP, ("wait s", "wait_seconds", _SECONDS), *(_ON_GPU if rate else _ON_CPU), *_REST)
    notes = [*peer_notes(results.rows), *settings["notes"]]
    notes.append("Ratios are of step times in the same round: below 1 is faster than resident.")
    notes.append("Peak RSS is over that of the imports, with loading included, from warm caches.")
    return "\n".join([*heading(results), sizes, "", *grid(results.rows, columns), "", *notes])
