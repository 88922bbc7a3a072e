"""What optimised models say of themselves: which blocks ran eager, and their notes. Warnings may be filtered out."""

from __future__ import annotations

import sys
import weakref
from typing import Any

from hotblocks.diagnose.recorder.records import Recording


class ModelNotes:
    def __init__(self) -> None:
        self._told_before = weakref.WeakKeyDictionary({state: _told(state) for state in _alive()})

    def add_news(self, recording: Recording) -> None:
        eager: dict[str, list[str]] = {}
        for state in _alive():
            before = self._told_before.get(state, [])
            for news in (item for item in _told(state) if item not in before):
                if isinstance(news, str):
                    recording.notes[news] = None
                else:
                    eager.setdefault(news.reason, []).append(news.name)
        recording.eager_blocks.update(eager)


def _alive() -> list[Any]:
    # Recording a plain torch.compile should not pay for importing the runtime.
    return list(getattr(sys.modules.get("hotblocks.runtime.state"), "ALL_STATES", ()))


def _told(state: Any) -> list[Any]:
    return [*state.eager_records(), *state.notes]
