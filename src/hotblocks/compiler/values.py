"""Python values as text that is the same in every process, for the store's keys."""

from __future__ import annotations

import enum
import functools
import hashlib
import inspect
import logging
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from hotblocks.compiler.watch import Watch

SCALARS = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, enum.Enum)
# What hooks and the runner put on a module. They act round its call, not inside it.
OUTSIDE = frozenset({"forward", "_old_forward", "_hf_hook", "_diffusers_hook", "_hotblocks", "hf_device_map"})
_VERSIONED = frozenset({*sys.stdlib_module_names, "torch", "numpy", "triton"}) - {"__main__"}


def digest(parts: Iterable[str]) -> str:
    return hashlib.sha256("\0".join(parts).encode(errors="backslashreplace")).hexdigest()[:32]


def is_versioned(module_name: str | None) -> bool:
    """Whether a library's version stands for its code, so that there is no need to read it."""
    return (module_name or "builtins").partition(".")[0] in _VERSIONED


def qualified_name(definition: Any) -> str:
    return f"{getattr(definition, '__module__', None)}.{getattr(definition, '__qualname__', None)}"


class _Slots:
    """A live view of what an object keeps in `__slots__`."""

    def __init__(self, owner: Any) -> None:
        self._owner = owner
        slots = inspect.getmembers(type(owner), inspect.ismemberdescriptor)
        self._names = [name for name, _ in slots if not name.startswith("__")]

    def __iter__(self) -> Iterator[Any]:
        return (getattr(self._owner, name, None) for name in self._names)


class Speller:
    """Spells values out. On the way it collects the classes and functions that it meets, and watches containers."""

    def __init__(self, watch: Watch) -> None:
        self.watch = watch
        self.definitions: dict[Any, None] = {}
        self._open: set[int] = set()

    def spell(self, value: Any) -> str:
        if isinstance(value, SCALARS):
            return repr(value)
        if isinstance(value, type | types.FunctionType):
            self.definitions[value] = None
            return qualified_name(value)
        if id(value) in self._open:
            return "..."
        self._open.add(id(value))
        try:
            return f"{self.spell(type(value))}({self._contents(value)})"
        finally:
            self._open.remove(id(value))

    def _contents(self, value: Any) -> str:
        if isinstance(value, torch.Tensor | logging.Logger):
            return ""  # A graph that reads a tensor found here is refused when it is traced.
        if isinstance(value, np.ndarray | np.generic):
            self.watch.add_measure(np.ndarray.tobytes, np.asarray(value))
            return f"{value.dtype}{value.shape}{hashlib.sha256(value.tobytes()).hexdigest()}"
        if isinstance(value, dict):
            return self._items(value)
        if isinstance(value, list | tuple | set | frozenset):
            if isinstance(value, list | set):
                self.watch.add_members(value)
            members = [self.spell(member) for member in value]
            return ",".join(sorted(members) if isinstance(value, set | frozenset) else members)
        if isinstance(value, functools.partial):
            return self.spell((value.func, value.args, value.keywords))
        if isinstance(value, types.MethodType):
            return self.spell((value.__func__, value.__self__))
        if isinstance(value, types.ModuleType):
            return value.__name__
        if isinstance(value, torch.nn.Module):
            self.watch.add_members(vars(value).values())
            return self.spell(tuple(item for item in vars(value).items() if item[0] not in OUTSIDE))
        if isinstance(value, types.SimpleNamespace) or not is_versioned(type(value).__module__):
            return self._items(getattr(value, "__dict__", {})) + self._slots(value)
        if hasattr(value, "__wrapped__"):  # as under functools.lru_cache
            return self.spell(value.__wrapped__)
        if isinstance(value, types.BuiltinFunctionType):
            return qualified_name(value)
        return "" if " at 0x" in (text := repr(value)) else text

    def _slots(self, value: Any) -> str:
        if not hasattr(type(value), "__slots__"):
            return ""
        slots = _Slots(value)
        self.watch.add_members(slots)
        return self.spell(tuple(slots))

    def _items(self, table: Mapping[Any, Any]) -> str:
        self.watch.add_members(table.keys())
        self.watch.add_members(table.values())
        return ",".join(f"{self.spell(key)}:{self.spell(member)}" for key, member in table.items())
