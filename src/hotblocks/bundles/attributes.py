"""An attribute of any type as text that is the same in every process and release."""

from __future__ import annotations

import datetime
import enum
import functools
import hashlib
import inspect
import logging
import numbers
import re
import types
from collections import deque
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hotblocks import _torch
from hotblocks.compiler.snapshot.block import is_plain
from hotblocks.compiler.snapshot.provenance import is_library, package_of
from hotblocks.compiler.snapshot.values import OUTSIDE
from hotblocks.compiler.snapshot.watch import Watch
from hotblocks.dtypes import dtype_name

_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, slice, torch.dtype, np.dtype)
_KNOWN_BY_TEXT = (numbers.Number, PurePath, datetime.date, datetime.timedelta, re.Pattern)
_LONGEST_TEXT = 60


class Describer:
    """Spells attributes as text, watches all that it has looked into, and notes any foreign code in them."""

    def __init__(self, watch: Watch, layers: Mapping[nn.Module, str]) -> None:
        self.tensors: list[Tensor] = []
        self.has_met_foreign_code = False
        self._watch, self._layers = watch, layers
        self._met: dict[int, tuple[Any, str]] = {}

    def describe(self, value: Any) -> str:
        return _shortened(self._text(value))

    def meet(self, definition: Any) -> None:
        self.has_met_foreign_code |= not is_library(package_of(definition))

    def _text(self, value: Any) -> str:
        self.meet(type(value))
        if isinstance(value, enum.Enum):
            return f"{type(value).__name__}.{value.name}"
        if isinstance(value, np.generic):
            return repr(value.item())
        if isinstance(value, _PLAIN):
            return repr(value)
        if id(value) not in self._met:
            self._met[id(value)] = value, "..."  # what a mention of it inside itself gets
            self._met[id(value)] = value, _shortened(self._contents(value))
        return self._met[id(value)][1]

    def _contents(self, value: Any) -> str:
        if isinstance(value, nn.Module) and value in self._layers:
            return f"the layer {self._layers[value]}"
        if isinstance(value, Tensor):
            self.tensors += [value] if is_plain(value) else []
            return fingerprint(value) if is_plain(value) else layout(value)
        if isinstance(value, np.ndarray):
            self._watch.add_measure(_array, value)
            return _array(value)
        if isinstance(value, types.MethodType):
            return f"{self._text(value.__self__)}.{self._text(value.__func__)}"
        if inspect.isroutine(value) or isinstance(value, type | types.ModuleType):
            self.meet(value)
            return getattr(value, "__name__", "")  # bare, since releases move things between modules
        if isinstance(value, functools.partial):
            return self._text((value.func, value.args, value.keywords))
        if isinstance(value, Mapping):
            return self._items(value)
        if isinstance(value, list | tuple | set | frozenset | deque):  # A tuple comes back from a checkpoint as a list.
            if isinstance(value, list | set | deque):
                self._watch.add_members(value)
            members = list(map(self._text, value))
            return f"[{', '.join(sorted(members) if isinstance(value, set | frozenset) else members)}]"
        if isinstance(value, torch.device | logging.Logger):  # which say where it runs, not what it computes
            return type(value).__name__
        if isinstance(value, _KNOWN_BY_TEXT):
            return str(value)
        slots = [name for name, _ in inspect.getmembers(type(value), inspect.ismemberdescriptor) if name[:2] != "__"]
        held = self._text([getattr(value, name, None) for name in slots]) if slots else ""
        for name in slots:
            self._watch.add_measure(functools.partial(_identity_of, name), value)
        return type(value).__name__ + (self._items(vars(value)) if hasattr(value, "__dict__") else "") + held

    def _items(self, table: Mapping[Any, Any]) -> str:
        self._watch.add_members(table.keys())
        self._watch.add_members(table.values())
        items = (f"{self._text(key)}: {self._text(item)}" for key, item in table.items() if key not in OUTSIDE)
        return f"{{{', '.join(sorted(items))}}}"


def layout(weight: Tensor) -> str:
    return f"{dtype_name(weight.dtype)}{list(weight.shape)}"


def fingerprint(weight: Tensor) -> str:
    memory = _torch.unowned(weight).cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
    return f"{layout(weight)} #{hashlib.sha256(memory.data).hexdigest()[:32]}"


def _shortened(text: str) -> str:
    if len(text) <= _LONGEST_TEXT:
        return text
    return f"{text[:20]}... #{hashlib.sha256(text.encode(errors='backslashreplace')).hexdigest()[:32]}"


def _array(array: np.ndarray) -> str:
    values = repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes()
    return f"{array.dtype}{list(array.shape)} #{hashlib.sha256(values).hexdigest()[:32]}"


def _identity_of(name: str, owner: Any) -> tuple[int, Any]:
    """A slot's id, with its value, so that no other value can turn up at that address."""
    value = getattr(owner, name, None)
    return id(value), value
