"""What the planner is given, and what it returns."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from hotblocks.byte_sizes import format_size

UnitKey = tuple[str, int]  # a component's name, and the index of one of its units


@dataclass(frozen=True)
class Sizes:
    """The bytes of one component's weights, in all and for each unit."""

    name: str
    every_step: bool  # Denoisers and ControlNets take turns within a step, so they share the budget.
    total: int
    fixed: int  # buffers and the like, which never leave the device
    units: tuple[int, ...]
    blocks: tuple[int, ...]  # which of the units are blocks


@dataclass(frozen=True)
class Manual:
    """One component's plan, given in place of a budget."""

    keep_bytes: int = 0
    runs: int = 1  # The kept blocks lie in this many evenly placed ranges.
    blocks_ahead: int = 0
    most_bytes_ahead: int | None = None


@dataclass(frozen=True)
class Phase:
    """The layout of the arena while some components run: a ring of slots, and then a place for each kept unit."""

    sizes: dict[UnitKey, int]  # in the order in which they are expected
    kept: dict[UnitKey, int]  # offsets
    slots: int
    slot_bytes: int
    bytes_ahead: int  # the most that may be fetched and not yet used
    repeats: bool  # whether the first unit follows the last

    @property
    def extent(self) -> int:
        return self.slots * self.slot_bytes + sum(self.sizes[key] for key in self.kept)


@dataclass(frozen=True)
class Plan:
    """Where each component's weights live. Phases take turns in one arena, and a component in no phase is resident."""

    device: str
    budget: int | None
    components: tuple[Sizes, ...]
    phases: tuple[Phase, ...] = ()

    def phase_of(self, name: str) -> Phase | None:
        return next((phase for phase in self.phases if (name, 0) in phase.sizes), None)

    def keeps_whole(self, name: str) -> bool:
        phase = self.phase_of(name)
        return phase is None or all(key in phase.kept for key in phase.sizes if key[0] == name)

    @property
    def streams(self) -> bool:
        return bool(self.phases)

    @property
    def arena_bytes(self) -> int:
        return max((phase.extent for phase in self.phases), default=0)

    @property
    def weight_bytes(self) -> int:
        """The most that weights take on the device."""
        return self.arena_bytes + sum(
            sizes.fixed if self.phase_of(sizes.name) else sizes.total for sizes in self.components
        )

    def to_dict(self) -> dict[str, Any]:
        return {
            "device": self.device,
            "budget_bytes": self.budget,
            "weight_bytes": self.weight_bytes,
            "components": [self._describe(sizes) for sizes in self.components],
        }

    def __str__(self) -> str:
        total = format_size(sum(sizes.total for sizes in self.components))
        budget = "" if self.budget is None else f", within a budget of {format_size(self.budget)}"
        lines = [f"{total} of weights take at most {format_size(self.weight_bytes)} on {self.device}{budget}."]
        width = max(len(sizes.name) for sizes in self.components)
        for sizes in self.components:
            row = self._describe(sizes)
            if row["resident"]:
                how = "resident"
            elif not row["streamed_bytes"]:
                how = "on the device while it runs"
            else:
                how = (
                    f"keeps {len(row['kept_blocks'])} of {row['blocks']} blocks ({format_size(row['kept_bytes'])} with "
                    f"other layers), streams {format_size(row['streamed_bytes'])} a call through "
                    f"{row['slots']} x {format_size(row['slot_bytes'])}"
                )
            lines.append(f"  {sizes.name:{width}} {format_size(sizes.total):>8}  {how}")
            if row["streamed_bytes"] and row["kept_blocks"]:
                pattern = "".join(".#"[block in row["kept_blocks"]] for block in range(row["blocks"]))
                lines.append(f"  {'':{width}} {'':8}  {pattern}  (# is kept)")
        return "\n".join(lines)

    def _describe(self, sizes: Sizes) -> dict[str, Any]:
        phase = self.phase_of(sizes.name)
        kept = {unit for unit in range(len(sizes.units)) if phase is None or (sizes.name, unit) in phase.kept}
        streamed = sum(size for unit, size in enumerate(sizes.units) if unit not in kept)
        return {
            "name": sizes.name,
            "bytes": sizes.total,
            "resident": phase is None,
            "blocks": len(sizes.blocks),
            "kept_blocks": [block for block, unit in enumerate(sizes.blocks) if unit in kept],
            "kept_bytes": sizes.total if phase is None else sum(sizes.units) - streamed,
            "streamed_bytes": streamed,
            "slots": phase.slots if phase and streamed else 0,
            "slot_bytes": phase.slot_bytes if phase and streamed else 0,
        }
