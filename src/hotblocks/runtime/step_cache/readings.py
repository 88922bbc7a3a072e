"""What a callback may change between steps: a model's attributes, and those of its arguments that otherwise stay put.

Each is read into a flat list, and two lists are compared by value. So a scale that is set again as it was is no change.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from hotblocks import _torch
from hotblocks.compiler.values import SCALARS
from hotblocks.compiler.watch import Watch

Reading = list[Any]

# Their objects keep accounts of calls, and hold no settings of the model's.
_MACHINERY = re.compile(r"(torch|hotblocks|accelerate|diffusers\.hooks|logging|threading)\b")
_MODEL_LIBRARIES = re.compile(r"(builtins|types|torch|hotblocks|diffusers|transformers|peft)\b")
_UNUSED_BY_A_CALL = re.compile("_.*(backward|state_dict)_.*hooks")
_MOST_IN_A_SCALE = 8  # elements


def are_same(first: Reading, second: Reading) -> bool:
    return first is second or (len(first) == len(second) and all(map(_is_same, first, second)))


def _is_same(first: Any, second: Any) -> bool:
    if first is second:
        return True
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return first.device == second.device and torch.equal(first, second)
    return isinstance(first, _BY_VALUE) and isinstance(second, _BY_VALUE) and first == second


class _Identity:
    """Stands for a tensor that is too large to compare, and keeps its id from being used again."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self._tensor is other._tensor


_BY_VALUE = (*SCALARS, _Identity, MethodType)


def read_arguments(arguments: Mapping[str, Any]) -> Reading:
    """With copies of the tensors, since a callback may write to them."""
    return _read(arguments, Watch(), lambda tensor: [tensor.clone()])


class Attributes:
    """Of some models, their layers, and the objects that those hold, such as attention processors."""

    def __init__(self, models: Sequence[nn.Module]) -> None:
        self._models = list(models)
        self._watch: Watch | None = None
        self._reading: Reading = []

    def read(self) -> Reading:
        """The same list as last time, if nothing has been touched."""
        if self._watch is not None and not self._watch.changed():
            return self._reading
        watch, counted = Watch(), []

        def read_tensor(tensor: Tensor) -> Reading:
            if type(tensor) in (Tensor, nn.Parameter) and tensor.numel() <= _MOST_IN_A_SCALE and not tensor.is_meta:
                watch.add_measure(Tensor.tolist, tensor)
                return tensor.flatten().tolist()
            if not tensor.is_inference():  # which count no writes
                counted.append(tensor)
            return [_Identity(tensor)]

        self._reading = _read(self._models, watch, read_tensor) + _torch.write_counts(counted)
        watch.add_measure(_torch.write_counts, counted)
        self._watch = watch
        return self._reading


def _read(root: Any, watch: Watch, read_tensor: Callable[[Tensor], Reading]) -> Reading:
    reading: Reading = []
    pending, seen = [root], {}
    while pending:
        value = pending.pop()
        if isinstance(value, SCALARS):
            reading.append(value)
        elif isinstance(value, Tensor):
            reading += read_tensor(value)
        elif isinstance(value, tuple):
            reading.append(len(value))
            pending += value
        elif id(value) not in seen:
            seen[id(value)] = value
            parts = _parts(value, watch)
            reading.append(value if parts is None else len(parts))
            pending += parts or ()
        else:
            reading.append(value if isinstance(value, type | FunctionType) else type(value))
    return reading


def _parts(value: Any, watch: Watch) -> list[Any] | None:
    """All that it holds, which is watched from now on. None if only its identity can be compared."""
    if isinstance(value, dict):
        if value and all(isinstance(each, float) for each in value.values()):
            # By value: a call with a LoRA scale multiplies these and divides them again.
            watch.add_measure(dict, value)
        else:
            watch.add_members(value.keys())
            watch.add_members(value.values())
        return list(value.items())
    if isinstance(value, list | set):
        watch.add_members(value)
        return list(value)
    if isinstance(value, type):
        if _MODEL_LIBRARIES.match(value.__module__):
            return None
        watch.add_members(vars(value).values())
        return [id(value), *value.__bases__, *(item for item in vars(value).items() if not item[0].startswith("__"))]
    if hasattr(value, "__array_interface__") and hasattr(value, "tobytes"):
        watch.add_measure(type(value).tobytes, value)
        return [value.tobytes()]
    if isinstance(value, FunctionType | MethodType | ModuleType) or not hasattr(value, "__dict__"):
        return None
    if not isinstance(value, nn.Module) and _MACHINERY.match(type(value).__module__):
        return None
    table = vars(value)
    watch.add_members(table.values())
    # accelerate's hook gives a module new tensors for each call.
    moved = _torch.tensor_tables(value) if isinstance(value, nn.Module) and "_hf_hook" in table else ()
    return [type(value)] + [
        (name, held)
        for name, held in table.items()
        if not (isinstance(held, dict) and (_UNUSED_BY_A_CALL.match(name) or any(held is each for each in moved)))
    ]
