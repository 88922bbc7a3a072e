"""Warnings that importing diffusers gives once torchao is installed, before a command can catch any logs."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

_LOGGERS = ("torch.utils._pytree", "diffusers.quantizers.torchao.torchao_quantizer")
# The first is addressed to torchao's authors. The second is about pickled weights, which no command reads.
_NOISE = re.compile("is an Enum subclass and is now natively supported|Unable to import `torchao` Tensor objects")


def _is_news(record: logging.LogRecord) -> bool:
    return not _NOISE.search(record.getMessage())


@contextmanager
def without_import_noise() -> Iterator[None]:
    with ExitStack() as undo:
        for logger in map(logging.getLogger, _LOGGERS):
            logger.addFilter(_is_news)
            undo.callback(logger.removeFilter, _is_news)
        yield
