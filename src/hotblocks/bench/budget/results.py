"""Turns the workers' answers into one row of figures for each peer of `bench --memory`."""

from __future__ import annotations

from dataclasses import dataclass, field
from statistics import median
from typing import Any

from hotblocks.bench.results import BaseRow, Measurements

CACHED, UNCACHED = "cached", "uncached"


@dataclass
class BudgetRow(BaseRow):
    """One peer's figures in `bench --memory`."""

    step_seconds: float | None = None
    ratio_to_resident: float | None = None
    wait_seconds: float | None = None
    disk_bytes: float | None = None
    busy_after_seconds: float | None = None
    uncached_step_seconds: float | None = None
    uncached_ratio_to_resident: float | None = None
    uncached_wait_seconds: float | None = None
    uncached_disk_bytes: float | None = None
    uncached_busy_after_seconds: float | None = None
    peak_rss_bytes: int | None = None
    rss_over_checkpoint: float | None = None
    peak_device_bytes: int | None = None
    peak_weight_bytes: int | None = None
    bytes_moved_per_step: int | None = None
    link_limit_seconds: float | None = None
    equals_resident: bool | None = None
    relative_rmse: float | None = None
    matches_eager: bool | None = None
    round_seconds: list[float] = field(default_factory=list)
    uncached_round_seconds: list[float] = field(default_factory=list)

    @property
    def sound(self) -> bool:
        # A UNet is cut into other graphs when it streams, so there it need only match eager.
        unexplained = self.equals_resident is False and not self.matches_eager
        return super().sound and self.matches_eager is not False and not unexplained


def budget_row(peer: str, samples: Measurements, checkpoint_bytes: int, link_rate: float | None) -> BudgetRow:
    if samples.status != "ok":
        return BudgetRow(peer, samples.status, samples.note)
    last = samples.steps[-1]
    moved = last.get("moved_bytes")
    row = BudgetRow(
        peer,
        samples.status,
        samples.note,
        **_timings([step for step in samples.steps if step["state"] == CACHED], ""),
        **_timings([step for step in samples.steps if step["state"] == UNCACHED], "uncached_"),
        peak_rss_bytes=last["host_bytes"],
        rss_over_checkpoint=last["host_bytes"] / checkpoint_bytes,
        peak_device_bytes=last.get("device_bytes"),
        peak_weight_bytes=last.get("weight_bytes"),
        bytes_moved_per_step=moved,
        link_limit_seconds=moved / link_rate if moved and link_rate else None,
        relative_rmse=samples.finite_error,
        matches_eager=samples.matches_eager,
    )
    if row.disk_bytes and row.disk_bytes > 0.05 * checkpoint_bytes:
        row.note = f"its files did not stay cached: a cached step read {row.disk_bytes / 2**20:.0f} MiB from disk"
    return row


def _timings(steps: list[dict[str, Any]], prefix: str) -> dict[str, Any]:
    """The row's timing fields for these steps, each with `prefix` before its name."""

    def middle(name: str) -> float | None:
        values = [step[name] for step in steps if name in step]
        return median(values) if values else None

    figures = {
        "step_seconds": middle("seconds"),
        "round_seconds": [step["seconds"] for step in steps],
        **{name: middle(name) for name in ("ratio_to_resident", "wait_seconds", "disk_bytes", "busy_after_seconds")},
    }
    return {prefix + name: value for name, value in figures.items()}
