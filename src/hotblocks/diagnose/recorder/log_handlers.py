"""Passes a logger's records to a function. Imports no torch, so it can be used before the program does."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable
from contextlib import ExitStack


def listen(name: str, level: int, hear: Callable[[logging.LogRecord], None], undo: ExitStack) -> logging.Handler:
    """Call `hear` with each record that this process gives the named logger, until `undo` closes."""
    logger, handler, process = logging.getLogger(name), logging.Handler(level), os.getpid()
    handler.emit = hear  # type: ignore[method-assign, assignment]
    handler.addFilter(lambda _: os.getpid() == process)
    # First, because torch's own trace handler removes itself in mid-record, which makes logging skip the next one.
    logger.handlers.insert(0, handler)
    undo.callback(logger.removeHandler, handler)
    return handler
