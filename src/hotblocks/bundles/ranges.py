"""The sizes that a bundle serves, in the user's terms. The command line reads them before it imports torch."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from hotblocks.errors import HotblocksError

BACKENDS = ("aoti", "onnx", "openvino", "tensorrt")
_LARGEST = {"batch": 4096, "height": 16_384, "width": 16_384, "tokens": 65_536}
_TYPED = re.compile(r"[(\[]?\s*\d{1,9}(\s*(-|\u2013|:|\.\.|,|to)\s*\d{1,9})?\s*[)\]]?", re.ASCII)
_THOUSANDS = re.compile(r"\d{1,2},\d{3}")


class Range(NamedTuple):
    """The least and the most of one size, both included."""

    least: int
    most: int

    def __str__(self) -> str:
        return f"{self.least} to {self.most}" if self.is_open else str(self.least)

    @property
    def is_open(self) -> bool:
        return self.least < self.most

    def second(self, natural: int) -> int:
        """The size to trace at. It differs from the least, so that the two checks show that the size is free."""
        return natural if self.least < natural <= self.most else self.most


def check_backend(backend: str) -> None:
    if backend not in BACKENDS:
        raise HotblocksError(f"A bundle's backend cannot be {backend!r}. Use one of {', '.join(BACKENDS)}.")


def parse_ranges(given: Mapping[str, Any], *, static: bool) -> dict[str, Range]:
    """Parses each size that is not None, from a number, a pair or a text such as "1-4"."""
    ranges = {term: _parse(term, value) for term, value in given.items() if value is not None}
    for term, sizes in ranges.items():
        if static and sizes.is_open:
            raise HotblocksError(f"static contradicts a {term} of {sizes}. Give one number, or leave static out.")
    return ranges


def describe(ranges: Mapping[str, Sequence[int]]) -> str:
    return ", ".join(f"{term} {Range(*sizes)}" for term, sizes in ranges.items())


def _parse(term: str, value: Any) -> Range:
    ends = list(value) if isinstance(value, tuple | list) else [value]
    if isinstance(value, str) and _THOUSANDS.fullmatch(text := value.strip()):
        raise HotblocksError(
            f"{term} cannot be {text!r}, which may be one number or two. "
            f"Write {text.replace(',', '')}, or a range as in 1-4."
        )
    if isinstance(value, str) and _TYPED.fullmatch(value.strip()):
        ends = [int(number) for number in re.findall(r"\d+", value)]
    if len(ends) in (1, 2) and all(type(end) is int for end in ends) and 1 <= ends[0] <= ends[-1] <= _LARGEST[term]:
        return Range(ends[0], ends[-1])
    raise HotblocksError(
        f"{term} cannot be {repr(value)[:40]}. Give one number, or the least and the most (as in 1-4), "
        f"from 1 to {_LARGEST[term]}."
    )
