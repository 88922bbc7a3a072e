"""Parses `bench --inputs`, in perf_run's notation: `(2, 4, 64, 64)@fp16;(2);(2, 1, 768)`."""

from __future__ import annotations

import math
import re

from hotblocks.bench.case import Input
from hotblocks.errors import HotblocksError

DTYPES = {
    "fp32": "float32",
    "fp16": "float16",
    "half": "float16",
    "bf16": "bfloat16",
    **{name: name for name in ("int32", "int64", "bool")},
}
MOST_INPUTS, MOST_AXES, MOST_ELEMENTS, LONGEST_TEXT = 16, 6, 2**28, 2000
_SHAPE = re.compile(r"\(([0-9]+(?:,[0-9]+)*),?\)(?:@(\w+))?")
_EXAMPLE = '"(1, 4, 64, 64)@fp16;(1);(1, 77, 768)"'


def parse_inputs(text: str) -> tuple[Input, ...]:
    parts = [part.strip() for part in text.strip().rstrip(";").split(";")]
    if len(text) > LONGEST_TEXT or len(parts) > MOST_INPUTS:
        raise HotblocksError(f"--inputs is too long. Give up to {MOST_INPUTS} shapes, in {LONGEST_TEXT} characters.")
    inputs = tuple(map(_parse_one, parts))
    if sum(math.prod(shape) for shape, _ in inputs) > MOST_ELEMENTS:
        raise HotblocksError(f"--inputs has over {MOST_ELEMENTS:,} elements. Give smaller shapes.")
    return inputs


def _parse_one(part: str) -> Input:
    if not (found := _SHAPE.fullmatch(re.sub(r"\s*([(),@])\s*", r"\1", part).lower())):
        raise HotblocksError(f"--inputs has {part[:60]!r}, which is not a shape. Write them as in {_EXAMPLE}.")
    shape = tuple(map(int, found[1].split(",")))
    if 0 in shape or len(shape) > MOST_AXES:
        raise HotblocksError(f"--inputs cannot have {part[:60]!r}. Give up to {MOST_AXES} sizes, each at least 1.")
    if found[2] and found[2] not in DTYPES:
        raise HotblocksError(f"--inputs has no dtype {found[2][:20]!r}. Use {', '.join(DTYPES)}.")
    return shape, DTYPES.get(found[2])
