"""Finding words in text that may have been wrapped, quoted or escaped anywhere, and showing such text safely."""

from __future__ import annotations

import re

# Stands where a line had the prefix of a log level below ERROR.
QUIET = "\x01"
LONGEST_QUOTE = 300

# Slashes go too, so that a path reads the same from Windows, from Linux, and after markdown has eaten a backslash.
_IGNORED = bytes(range(33)) + b"\"'`\\/|*>"


def squeeze(text: str) -> str:
    """What is left of text however it was pasted: its ASCII in lower case, with no spaces, quotes or slashes."""
    return text.encode("ascii", "ignore").translate(None, _IGNORED).lower().decode()


def wrappable(*words: str) -> str:
    """A pattern for any of the words, which a terminal may have broken at any letter."""
    return "|".join("\n?".join(r"\s{0,3}" if c == " " else re.escape(c) for c in word) for word in words)


def locate(phrase: str, text: str) -> int:
    """Where in `text` its squeezed form first has `phrase`, which is squeezed too. -1 if nowhere."""
    wanted = squeeze(text).find(phrase)
    if wanted < 0:
        return -1
    start, end = 0, len(text)
    while end - start > 1:
        middle = (start + end) // 2
        passed = len(squeeze(text[start:middle]))
        start, end, wanted = (middle, end, wanted - passed) if passed <= wanted else (start, middle, wanted)
    return start


def line_start(text: str, at: int, reach: int) -> int:
    """Where the line starts, looking back no further than `reach`."""
    earliest = max(at - reach, 0)
    return text.rfind("\n", earliest, at) + 1 or earliest


def line_at(text: str, at: int) -> str:
    """The line round a position, cut to a length that can be read."""
    start = line_start(text, at, LONGEST_QUOTE * 2 // 3)
    is_cut = start > 0 and text[start - 1] != "\n"
    return "..." * is_cut + quote(text[start : start + 2 * LONGEST_QUOTE].partition("\n")[0])


def quote(text: str) -> str:
    """Make text from a log safe to print: one short line with no escapes, controls, bidi marks or lone surrogates."""
    line = " ".join(text[: 4 * LONGEST_QUOTE].replace(QUIET, "").split())
    shown = "".join(c if c.isprintable() else "\ufffd" for c in line[:LONGEST_QUOTE])
    return shown + "..." * (len(line) > LONGEST_QUOTE)
