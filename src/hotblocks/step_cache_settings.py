"""What `step_cache` can be set to. Like the other options, it imports no torch."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any

from hotblocks.errors import HotblocksError

PRESETS = ("fast", "faster")
MOST_ORDER = 2
_LEAST = {"first_blocks": 1, "last_blocks": 0, "warmup_steps": 0, "max_skipped": 0, "max_in_a_row": 0, "order": 0}


@dataclass(frozen=True)
class StepCacheSettings:
    """The parsed `step_cache` option. None takes a default, which differs between a stack of blocks and a UNet."""

    threshold: float | str  # relative L1 change since the last computed step, or a preset
    first_blocks: int | None = None  # that always run, and show the change
    last_blocks: int | None = None  # that always run
    warmup_steps: int | None = None  # computed at the start of each picture
    max_skipped: int | None = None  # steps of one picture
    max_in_a_row: int | None = None
    order: int | None = None  # of the extrapolation: 0 reuses, 1 follows a line, 2 a parabola

    @classmethod
    def parse(cls, value: Any) -> StepCacheSettings:
        """From a number, a preset, a mapping of the fields, or text such as "0.1,order=1"."""
        if isinstance(value, cls):
            return value
        if isinstance(value, str):
            value = _split(value)
        given = dict(value) if isinstance(value, Mapping) else {"threshold": value}
        names = [field.name for field in fields(cls)]
        for name in given.keys() - names:
            raise HotblocksError(f"step_cache has no setting {name!r}. The settings are {', '.join(names)}.")
        threshold = _threshold(given.pop("threshold", None))
        return cls(threshold, **{name: _count(name, count) for name, count in given.items() if count is not None})

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None}

    def __str__(self) -> str:
        return ",".join(
            str(value) if name == "threshold" else f"{name}={value}" for name, value in self.given().items()
        )


def _split(text: str) -> dict[str, str]:
    given: dict[str, str] = {}
    for part in filter(None, map(str.strip, text.lower().split(","))):
        name, _, value = part.rpartition("=")
        name = name.strip().replace("-", "_") or "threshold"
        if name in given:
            hint = " Write a decimal with a point, as in 0.08." if name == "threshold" else ""
            raise HotblocksError(f"step_cache={text!r} gives {name} twice.{hint}")
        given[name] = value.strip()
    return given


def _threshold(value: Any) -> float | str:
    if value is None:
        raise HotblocksError("step_cache has no threshold. Begin it with fast, faster, or a number such as 0.08.")
    if isinstance(value, str) and value in PRESETS:
        return value
    try:
        number = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not 0 <= number < math.inf:
        raise HotblocksError(f"step_cache's threshold cannot be {value!r}. Use fast, faster, or a number such as 0.08.")
    return number


def _count(name: str, value: Any) -> int:
    least, most = _LEAST[name], MOST_ORDER if name == "order" else 1_000_000
    text = str(value)
    if not (text.isdecimal() and len(text) < 10 and least <= int(text) <= most):
        raise HotblocksError(f"step_cache's {name} cannot be {value!r}. Use a whole number from {least} to {most:,}.")
    return int(text)
