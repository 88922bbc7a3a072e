"""Listens to torch.compile and to hotblocks while a program runs.

Nothing here imports torch until the program compiles: a script may have yet to set CUDA_VISIBLE_DEVICES.
"""

from __future__ import annotations

import logging
import os
import sys
import weakref
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from hotblocks.compiler import events
from hotblocks.diagnose.recorder.folder import DumpFolder
from hotblocks.diagnose.recorder.log_handlers import listen
from hotblocks.diagnose.recorder.records import Recording

if TYPE_CHECKING:
    from hotblocks.diagnose.recorder.listeners import Listeners

# The one private name of torch's that is not in _torch.py, since that imports torch. It has a contract test too.
TRACE_LOGGER = "torch.__trace"


class Recorder:
    """Fills a `Recording` from the moment that it is made until `stop`. It loads its listeners at the first event."""

    def __init__(self, folder: DumpFolder) -> None:
        self.recording, self._folder = Recording(), folder
        self._undo = ExitStack()
        self._process = os.getpid()
        self._loaded: Listeners | None = None
        self._model_notes = _ModelNotes()
        self._trace = listen(TRACE_LOGGER, logging.NOTSET, self._hear_first_event, self._undo)
        events.LISTENERS.append(self._hear_block)
        self._undo.callback(events.LISTENERS.remove, self._hear_block)
        events.CAPTURE_LISTENERS.append(self._hear_failed_capture)
        self._undo.callback(events.CAPTURE_LISTENERS.remove, self._hear_failed_capture)

    @property
    def is_forked(self) -> bool:
        return os.getpid() != self._process

    def stop(self) -> None:
        self._undo.close()
        logger = logging.getLogger(TRACE_LOGGER)
        if logger.disabled or (self._loaded and logger.level and not logger.isEnabledFor(logging.DEBUG)):
            self.recording.notices["torch.compile"] = "logging.config or logging.disable turned its trace off"
        if self._loaded:
            self._loaded.finish()
        with self.recording.section("blocks that ran eager"):
            self._model_notes.add_news(self.recording)

    def _listeners(self) -> Listeners:
        from hotblocks.diagnose.recorder.listeners import Listeners

        self._loaded = self._loaded or Listeners(self.recording, self._folder, self._undo)
        return self._loaded

    def _hear_first_event(self, record: logging.LogRecord) -> None:
        with self.recording.section("torch.compile"):
            self._trace.emit = self._listeners().attach()  # type: ignore[method-assign, assignment]
            self._trace.emit(record)

    def _hear_block(self, *event: Any) -> None:
        if not self.is_forked:
            with self.recording.section("hotblocks' blocks"):
                self._listeners().blocks.hear(*event)

    def _hear_failed_capture(self, *event: Any) -> None:
        if not self.is_forked:
            with self.recording.section("hotblocks' blocks"):
                self._listeners().blocks.hear_failed_capture(*event)


class _ModelNotes:
    """Collects optimised models' notes and eager blocks, which the program's warning filters might hide."""

    def __init__(self) -> None:
        self._told_before = weakref.WeakKeyDictionary({state: _told(state) for state in _alive()})

    def add_news(self, recording: Recording) -> None:
        """Add to the recording what the models have reported since it began."""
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
