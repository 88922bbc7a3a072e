"""Python values as text that is the same in every process, for the store's keys."""

from __future__ import annotations

import argparse
import contextlib
import contextvars
import enum
import functools
import hashlib
import inspect
import logging
import operator
import sys
import threading
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from hotblocks.compiler.watch import Watch

SCALARS = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, enum.Enum)
# What hooks, loaders and the runner put on a module. They act round its call, not inside it.
OUTSIDE = frozenset(
    {"forward", "_old_forward", "_hf_hook", "_diffusers_hook", "_hotblocks", "hf_device_map", "_hf_peft_config_loaded"}
    | {"fuse_lora"}
)
_CODE = operator.attrgetter("__code__")
_MOST_NUMBERS_READ = 256
_VERSIONED = frozenset({*sys.stdlib_module_names, "torch", "numpy", "triton"}) - {"__main__"}


def digest(parts: Iterable[str]) -> str:
    return hashlib.sha256("\0".join(parts).encode(errors="backslashreplace")).hexdigest()[:32]


def is_versioned(module_name: str | None) -> bool:
    """Whether a library's version stands for its code, so that there is no need to read it."""
    return (module_name or "builtins").partition(".")[0] in _VERSIONED


def is_versioned_code(value: Any) -> bool:
    """The same of a class or function. A wrapper takes the name of what it wraps, so both have to be a library's."""
    written_in = value.__globals__.get("__name__", "__main__") if isinstance(value, types.FunctionType) else None
    return is_versioned(getattr(value, "__module__", None)) and is_versioned(written_in)


def qualified_name(definition: Any) -> str:
    return f"{getattr(definition, '__module__', None)}.{getattr(definition, '__qualname__', None)}"


def nested_code(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from nested_code(constant)


class Speller:
    """Spells values out. It collects the classes and functions that it meets, and watches what can change."""

    def __init__(self, watch: Watch) -> None:
        self.watch = watch
        self.definitions: dict[Any, str] = {}
        self._open: set[int] = set()

    def spell(self, value: Any) -> str:
        if isinstance(value, SCALARS):
            return repr(value)
        if isinstance(value, type | types.FunctionType):
            if value not in self.definitions:
                self.definitions[value] = qualified_name(value)  # what a mention of it inside itself gets
                self.definitions[value] += self._definition(value)
            return self.definitions[value]
        if id(value) in self._open:
            return "..."
        self._open.add(id(value))
        try:
            return f"{self.spell(type(value))}({self._contents(value)})"
        finally:
            self._open.remove(id(value))

    def _definition(self, value: type | types.FunctionType) -> str:
        """Closures, and classes made inside a function, differ under one name."""
        if is_versioned_code(value):
            return ""
        if isinstance(value, type):
            members = vars(value).items() if "<locals>" in value.__qualname__ else ()
            return "".join(self.spell(member) for name, member in members if name[0] != "_" or name == "__call__")
        parts = [_bytecode(value.__code__)]
        self.watch.add_measure(_CODE, value)  # IPython's autoreload replaces it
        for name in ("__defaults__", "__kwdefaults__"):
            if defaults := getattr(value, name):
                self.watch.add_attribute(value, name)
                parts.append(self.spell(defaults))
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):  # a variable not yet assigned
                self.watch.add_attribute(cell, "cell_contents")
                content = cell.cell_contents
                # `super()` encloses its own class, whose text would depend on which of the two was met first.
                is_own_class = isinstance(content, type) and value.__qualname__.startswith(f"{content.__qualname__}.")
                parts.append("" if is_own_class else self.spell(content))
        return f":{digest(parts)}"

    def _contents(self, value: Any) -> str:
        if isinstance(value, dict):
            return self._items(value) + (self._items(vars(value)) if hasattr(value, "__dict__") else "")
        if isinstance(value, list | tuple | set | frozenset):
            if isinstance(value, list | set):
                self.watch.add_members(value)
            members = [self.spell(member) for member in value]
            return ",".join(sorted(members) if isinstance(value, set | frozenset) else members)
        if isinstance(value, torch.Tensor | np.ndarray):
            return self._measured(_array, value)
        if isinstance(value, functools.partial):
            return self.spell((value.func, value.args, value.keywords))
        if isinstance(value, types.MethodType):
            return self.spell((value.__func__, value.__self__))
        if isinstance(value, types.ModuleType | types.BuiltinFunctionType | logging.Logger):
            return f"{getattr(value, '__module__', '')}.{getattr(value, '__name__', '')}"
        if isinstance(value, torch.nn.Module):
            self.watch.add_members(vars(value).values())
            return self.spell(tuple(item for item in vars(value).items() if item[0] not in OUTSIDE))
        if isinstance(value, contextvars.ContextVar):
            return self._read(lambda: [value.get(None)])
        if isinstance(value, threading.local):
            return self._read(lambda: [*vars(value), *vars(value).values()])
        if isinstance(value, types.SimpleNamespace | argparse.Namespace) or not is_versioned(type(value).__module__):
            return self._items(getattr(value, "__dict__", {})) + self._slots(value)
        if hasattr(value, "__wrapped__"):  # as under functools.lru_cache
            return self.spell(value.__wrapped__)
        if isinstance(value, types.MemberDescriptorType):  # which cannot change
            return repr(value)
        return "" if " at 0x" in repr(value) else self._measured(repr, value)

    def _items(self, table: Mapping[Any, Any]) -> str:
        self.watch.add_members(table.keys())
        self.watch.add_members(table.values())
        return ",".join(f"{self.spell(key)}:{self.spell(member)}" for key, member in table.items())

    def _slots(self, value: Any) -> str:
        if not hasattr(type(value), "__slots__"):
            return ""
        names = [name for name, _ in inspect.getmembers(type(value), inspect.ismemberdescriptor) if name[:2] != "__"]
        return self._read(lambda: [getattr(value, name, None) for name in names])

    def _read(self, read: Callable[[], list[Any]]) -> str:
        self.watch.add_reading(read)
        return self.spell(tuple(read()))

    def _measured(self, measure: Callable[[Any], str], value: Any) -> str:
        self.watch.add_measure(measure, value)
        return measure(value)


@functools.lru_cache(maxsize=4096)
def _bytecode(outer: types.CodeType) -> str:
    parts = []
    for code in nested_code(outer):
        constants = tuple(constant for constant in code.co_consts if not isinstance(constant, types.CodeType))
        parts += [code.co_code.hex(), *code.co_names, *code.co_varnames, Speller(Watch()).spell(constants)]
    return digest(parts)


def _array(value: torch.Tensor | np.ndarray) -> str:
    """Tracing refuses a graph that computes with a tensor found here, but code can still read its size or a number."""
    if isinstance(value, np.ndarray):
        return f"{value.dtype}{value.shape}{hashlib.sha256(value.tobytes()).hexdigest()}"
    numbers = value.tolist() if value.numel() <= _MOST_NUMBERS_READ and not value.is_meta else None
    return f"{value.dtype}{value.device}{value.shape}{numbers}"
