"""A safetensors file's header. The library's own reader maps the whole file, which fails if it exceeds memory."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

_LENGTH_BYTES = 8
_LONGEST_HEADER = 100_000_000  # the format's own limit
_MOST_ELEMENTS = 2**63 - 1
_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}
_BITS = {name: 8 * dtype.itemsize for name, dtype in _DTYPES.items()} | {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6}


class BadHeaderError(Exception):
    """What is wrong, as a clause. The caller knows which file it is, and how to get a good one."""


@dataclass(frozen=True)
class TensorInfo:
    """One tensor's dtype, shape and place in its file."""

    dtype: torch.dtype | None  # None where an element is smaller than a byte
    shape: tuple[int, ...]
    start: int  # in bytes, from the start of the file
    end: int


Header = dict[str, TensorInfo]


def read_header(read: Callable[[int, int], bytes], size: int) -> Header:
    """The tensors in a file of `size` bytes, of which `read(offset, count)` gives a part."""
    return read_header_and_metadata(read, size)[0]


def read_header_and_metadata(read: Callable[[int, int], bytes], size: int) -> tuple[Header, dict[str, Any]]:
    if size < _LENGTH_BYTES:
        raise BadHeaderError("it is too short to have a header")
    length = int.from_bytes(read(0, _LENGTH_BYTES), "little")
    if not 0 < length <= min(_LONGEST_HEADER, size - _LENGTH_BYTES):
        raise BadHeaderError(f"its header claims {length} bytes")
    text = read(_LENGTH_BYTES, length)
    try:
        content = json.loads(text.decode("utf-8"))
    except (ValueError, RecursionError):
        raise BadHeaderError("its header is not JSON") from None
    if not isinstance(content, dict):
        raise BadHeaderError("its header is not a JSON object")
    metadata = content.pop("__metadata__", None)
    position = _LENGTH_BYTES + length
    header = {name: _entry(name, claim, position) for name, claim in content.items()}
    for entry in sorted(header.values(), key=lambda entry: (entry.start, entry.end)):
        if entry.start != position:
            raise BadHeaderError("its tensors overlap or leave a gap")
        position = entry.end
    if position != size:
        raise BadHeaderError(f"it has {size} bytes, and its header describes {position}")
    return header, metadata if isinstance(metadata, dict) else {}


def _entry(name: str, claim: Any, base: int) -> TensorInfo:
    match claim:
        case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [start, end]} if dtype in _BITS:
            is_natural = all(type(number) is int and number >= 0 for number in (*shape, start, end))
            if is_natural and _is_bounded(shape) and torch.Size(shape).numel() * _BITS[dtype] == 8 * (end - start):
                return TensorInfo(_DTYPES.get(dtype), tuple(shape), base + start, base + end)
    raise BadHeaderError(f"the dtype, shape and offsets of {name[:100]!r} do not agree")


def _is_bounded(shape: list[int]) -> bool:
    """Whether a shape's product fits 64 bits. An empty tensor takes no bytes, so the file's size does not tell."""
    count = 1
    return all((count := count * max(size, 1)) <= _MOST_ELEMENTS for size in shape)
