"""Hands each of torch's events to the listener that it concerns."""

from __future__ import annotations

import logging
from collections.abc import Callable
from contextlib import ExitStack

import torch

from hotblocks import _torch
from hotblocks.diagnose.recorder.blocks import BlockListener
from hotblocks.diagnose.recorder.dynamo import DynamoListener
from hotblocks.diagnose.recorder.folder import DumpFolder
from hotblocks.diagnose.recorder.graphs import TEXTS, GraphFiles
from hotblocks.diagnose.recorder.log_handlers import listen
from hotblocks.diagnose.recorder.records import Recording

_MOST_WARNINGS = 200


class Listeners:
    """The part of the recorder that needs torch: the listeners to torch.compile and to hotblocks' blocks."""

    def __init__(self, recording: Recording, folder: DumpFolder, undo: ExitStack) -> None:
        self._recording, self._undo = recording, undo
        self._files = GraphFiles(recording, folder, undo)
        self.blocks = BlockListener(recording, self._files)
        self._dynamo = DynamoListener(recording, self._files)

    def attach(self) -> Callable[[logging.LogRecord], None]:
        """Hook into torch's compiler, which must be loaded. Returns the function that reads its trace."""
        with self._recording.section("rewritten code"):
            self._undo.callback(_torch.on_rewritten_code(self._dynamo.hear_rewritten))
        # A backward pass may be compiled inside a compiled function, where Dynamo would take our code for the user's.
        for name in _torch.WARNING_LOGGERS:
            listen(name, logging.WARNING, torch.compiler.disable(self._hear_warning), self._undo)
        return torch.compiler.disable(self._hear_trace)

    def finish(self) -> None:
        with self._recording.section("graphs"):
            self._dynamo.finish()
        self.blocks.finish()

    def _hear_trace(self, record: logging.LogRecord) -> None:
        with self._recording.section("torch.compile"):
            event, compile_id, fields, text = _torch.read_trace_record(record)
            if event and compile_id:
                self._dynamo.hear(event, compile_id, fields, text)
            elif event in TEXTS and not event.endswith("graph") and (block := self.blocks.being_built):
                self._files.hear(block, event, text, fields)

    def _hear_warning(self, record: logging.LogRecord) -> None:
        with self._recording.section("warnings"):
            if len(self._recording.warnings) < _MOST_WARNINGS:
                self._recording.warnings[record.getMessage()] = None
