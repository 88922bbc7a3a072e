"""Which of Dynamo's captures serves a call of a block with foreign code in it, and when to make another."""

from __future__ import annotations

import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hotblocks import _torch
from hotblocks._torch import pytree
from hotblocks.compiler.capture.dynamo import Capture
from hotblocks.compiler.events import CAPTURE_LISTENERS
from hotblocks.compiler.progress import progress
from hotblocks.compiler.snapshot.block import BlockSnapshot
from hotblocks.errors import CannotCompileError

MOST_CAPTURES_IN_A_ROW = 4
_MOST_KEPT = 16  # for each block
# Guidance calls a block twice a step, so a capture that serves this many more calls has outlasted its step.
_CALLS_TO_SETTLE = 2
_KEEPS_CHANGING = (
    "something that its code reads, such as a counter or a scale, keeps changing, and each value needs a graph. "
    "Make it a tensor"
)


def foreign_mode() -> str | None:
    """A function mode of this thread's that can change what any block does."""
    for mode in _torch.function_modes():
        if _torch.device_set_by(mode) is None:
            return f"the function mode {type(mode).__name__} round it"
    return None


@dataclass
class _Refusal:
    """A reason to run eager. What caused it may pass unseen, so Dynamo gets another try at ever longer intervals."""

    reason: str
    next_try: int
    calls: int = 0

    def is_due(self) -> bool:
        self.calls += 1
        if due := self.calls >= self.next_try:
            self.next_try *= 2
        return due


class SharedCaptures:
    """What the blocks of one model have in common, so that those of a kind are traced once."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.by_structure: dict[str, weakref.WeakSet[Capture]] = defaultdict(weakref.WeakSet)
        self.failures: dict[Hashable, _Refusal] = {}


class Captures:
    """Keeps the captures of one block, and traces another when none of them serves a call."""

    def __init__(self, name: str, symbolic: bool, shared: SharedCaptures) -> None:
        self._name, self._symbolic, self._shared = name, symbolic, shared
        self._recent: list[Capture] = []
        self._captured_at: list[Hashable] = []  # the sizes of the calls that were traced since it last settled
        self._hits = 0
        self._recompile_limit: _Refusal | None = None

    def find(self, block: BlockSnapshot, why: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Capture:
        """A capture that serves this call. `why` names the block's foreign code, for messages."""
        capture = next((each for each in self._recent if each.serves(block, args, kwargs)), None)
        if capture is None:
            with self._shared.lock:
                capture = self._find_elsewhere(block, why, args, kwargs)
            self._recent, self._hits = [capture, *self._recent][:_MOST_KEPT], 0
            return capture
        if capture is not self._recent[0]:
            self._recent = [capture, *(each for each in self._recent if each is not capture)]
        self._hits += 1
        if self._hits >= _CALLS_TO_SETTLE:
            self._captured_at, self._recompile_limit = [], None
        return capture

    def why_not_compile(self) -> str | None:
        return self._recompile_limit.reason if self._recompile_limit else None

    def _find_elsewhere(self, block: BlockSnapshot, why: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Capture:
        others = self._shared.by_structure[block.structure]
        if capture := next((each for each in others if each.serves(block, args, kwargs)), None):
            return capture
        leaves, structure = pytree.tree_flatten((args, kwargs))
        sizes = tuple(leaf.shape for leaf in leaves if isinstance(leaf, Tensor))
        kind = (block.structure, block.code.digest, why, torch.is_grad_enabled(), str(structure), *map(type, leaves))
        failure = self._shared.failures.get(kind)
        if self._captured_at.count(sizes) >= MOST_CAPTURES_IN_A_ROW:
            self._recompile_limit = self._recompile_limit or _Refusal(_KEEPS_CHANGING, next_try=8)
        if (refusal := failure or self._recompile_limit) and not refusal.is_due():
            self._hits = 0
            raise CannotCompileError(refusal.reason)
        start = time.perf_counter()
        try:
            with progress(f"Tracing {self._name}, which has {why}"):
                capture = Capture(block, args, kwargs, symbolic=self._symbolic)
        except CannotCompileError as error:
            self._shared.failures.setdefault(kind, _Refusal(str(error), next_try=64))
            for listener in list(CAPTURE_LISTENERS):
                listener(self._name, type(block.module), error, time.perf_counter() - start)
            raise
        self._shared.failures.pop(kind, None)
        self._captured_at.append(sizes)
        others.add(capture)
        return capture
