"""Notices an attribute that changes from step to step, as when a callback ramps a scale."""

from __future__ import annotations

from hotblocks.compiler.snapshot.block import BlockSnapshot

# Guidance calls a block twice a step, so a value that lasts no longer lasted one step.
_CALLS_IN_A_STEP = 2
MOST_CHANGES = 3


class RecompileLimit:
    """Stops compiling a block whose attribute changes at every step, since each value needs a graph."""

    def __init__(self) -> None:
        self._changing: list[str] = []
        self._changes = 0
        self._calls = 0

    def count_call(self) -> None:
        self._calls += 1

    def count_change(self, old: BlockSnapshot, new: BlockSnapshot) -> None:
        changing = [name for name, text in new.attributes.items() if old.attributes.get(name, text) != text]
        if new.key != old.key:
            is_repeat = changing and changing == self._changing and self._calls <= _CALLS_IN_A_STEP
            self._changing, self._changes, self._calls = changing, self._changes + 1 if is_repeat else 1, 0

    def why_not_compile(self) -> str | None:
        """The reason to run eager, or None. It is None again once a value has outlasted a step."""
        if self._changes < MOST_CHANGES or self._calls > _CALLS_IN_A_STEP:
            return None
        return f"its attribute {self._changing[0]} keeps changing, and each value needs a graph. Make it a tensor"
