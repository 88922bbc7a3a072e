"""Amounts of memory, as people type and read them."""

from __future__ import annotations

import math
import re
from fractions import Fraction

from hotblocks.errors import HotblocksError

_PREFIXES = "kmgt"
_SIZE = re.compile(r"(\d{1,20}(?:\.\d{0,20})?|\.\d{1,20})\s*(?:([kmgt])(i?)(b?)|(b|bytes?)|(%))?", re.ASCII)
# Nobody means so few bytes, and many mean that many gigabytes.
_LEAST_BARE_COUNT = 1024
_FORMS = "Write it as 8GiB, 8GB, 512MiB or a count of bytes"


def parse_size(size: str | float, *, binary: bool = False, whole: int | None = None) -> int:
    """GiB and G are 1024³ bytes. So is GB if `binary`; otherwise it is 1000³. A percentage is a share of `whole`."""
    text = str(int(size) if isinstance(size, float) and size.is_integer() else size)
    match = _SIZE.fullmatch(" ".join(text.lower().replace("_", "").split()))
    if match is None or (match[6] and whole is None):
        advice = "Use a point for decimals, and no other separator" if re.search(r"\d,\d", text) else _FORMS
        raise HotblocksError(f"{text[:40]!r} is not an amount of memory. {advice}.")
    digits, prefix, says_binary, says_bytes, unit, percent = match.groups()
    number = Fraction(digits)
    if percent and whole is not None:
        if not 0 < number <= 100:
            raise HotblocksError(f"{text!r} is not a share of the device's memory. Use more than 0% and at most 100%.")
        return int(whole * number / 100)
    if prefix:
        base = 1000 if says_bytes and not (says_binary or binary) else 1024
        return int(number * base ** (_PREFIXES.index(prefix) + 1))
    if not unit and (number < _LEAST_BARE_COUNT or number.denominator != 1):
        raise HotblocksError(f"The amount of memory {digits} is ambiguous. Add a unit, as in {digits}GiB.")
    return int(number)


def format_size(count: int) -> str:
    """Three figures, rounded up, so that the text as a budget holds `count` bytes."""
    power = min((max(count, 1).bit_length() - 1) // 10, len(_PREFIXES))
    if power == 0:
        return f"{count}B"
    amount = Fraction(count, 1024**power)
    scale = 100 if amount < 10 else 10 if amount < 100 else 1
    return f"{math.ceil(amount * scale) / scale:g}{_PREFIXES[power - 1].upper()}iB"
