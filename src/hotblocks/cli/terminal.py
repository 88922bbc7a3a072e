"""Keeps text from acting on the terminal. Names, configs and logs come from files that anyone may have written."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any

# Controls but for tabs and new lines, marks that reorder text, and the surrogates that stand for undecodable bytes.
_ACTIVE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
# How the bars of a download begin a write: back to the line's start, or up to another bar.
_BAR_MOVES = re.compile(r"(\x1b\[A)+$|\r|")


def inert(text: str) -> str:
    return _ACTIVE.sub("\ufffd", text)


class InertStream:
    def __init__(self, stream: Any) -> None:
        self.stream = unfiltered(stream)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def write(self, text: str) -> int:
        moves = _BAR_MOVES.match(text)
        assert moves is not None
        shown = moves[0] + inert(text[moves.end() :].replace("\r\n", "\n"))
        encoding = getattr(self.stream, "encoding", None) or "utf-8"
        self.stream.write(shown.encode(encoding, "backslashreplace").decode(encoding))
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))


def unfiltered(stream: Any) -> Any:
    """The stream under an `InertStream`, for code that draws with escapes of its own."""
    return stream.stream if isinstance(stream, InertStream) else stream


@contextmanager
def inert_output() -> Iterator[None]:
    """Filter stdout and stderr. Libraries that are imported meanwhile log through the filter too."""
    with (
        redirect_stdout(sys.stdout and InertStream(sys.stdout)),
        redirect_stderr(sys.stderr and InertStream(sys.stderr)),
    ):
        yield
