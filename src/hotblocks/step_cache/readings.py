"""What a callback may change between steps: a model's attributes, and those of its arguments that otherwise stay put.

Each is read into a flat list, and two lists are compared by value. So a scale that is set again as it was is no change.
"""

from __future__ import annotations

import functools
import re
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from types import CellType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from hotblocks import _torch
from hotblocks.checksums import checksum
from hotblocks.compiler.snapshot.block import is_plain
from hotblocks.compiler.snapshot.values import SCALARS, nested_code
from hotblocks.compiler.snapshot.watch import Watch
from hotblocks.step_cache import flags
from hotblocks.step_cache.flags import Flag

Reading = list[Any]

# Their objects keep accounts of calls, and hold no settings of the model's.
_MACHINERY = re.compile(r"(torch|hotblocks|accelerate|diffusers\.hooks|logging|threading)\b")
_MODEL_LIBRARIES = re.compile(r"(builtins|types|torch|hotblocks|accelerate|diffusers|transformers|peft)\b")
_UNUSED_BY_A_CALL = frozenset(
    filter(re.compile("backward|state_dict|persistent|kwargs|always").search, vars(nn.Module()))
)
_MOST_IN_A_SCALE = 8  # elements
_MOST_IN_A_READ_BUFFER = 2**16


def differ(first: Reading, second: Reading) -> Flag:
    if first is second or len(first) != len(second):
        return first is not second
    return flags.either(*(_differs(one, other) for one, other in zip(first, second, strict=True) if one is not other))


def _differs(first: Any, second: Any) -> Flag:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        if (first.device, first.shape) != (second.device, second.shape):
            return True
        return (first != second).any() if flags.is_far(first) else not torch.equal(first, second)
    if isinstance(first, list) and isinstance(second, list):
        return differ(first, second)
    return not (isinstance(first, _BY_VALUE) and isinstance(second, _BY_VALUE) and first == second)


class _Identity:
    """Stands for a tensor that is too large to compare, and keeps its id from being used again."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self._tensor is other._tensor


_BY_VALUE = (*SCALARS, _Identity, MethodType)


def read_arguments(arguments: Mapping[str, Any]) -> Reading:
    """A reading of a call's arguments, with copies of the tensors, since a callback may write to them."""
    return _read(arguments, Watch(), lambda tensor, _: [tensor.clone()])


class AttributeReader:
    """Reads the attributes of some models, their layers, and objects in those, such as attention processors."""

    def __init__(self, models: Sequence[nn.Module]) -> None:
        self._models = list(models)
        self._watch: Watch | None = None
        self._reading: Reading = []
        self._far: dict[torch.device, list[Tensor]] = {}  # small tensors that are compared where they are

    def read(self) -> Reading:
        """The current reading. Its first part is the same list as last time, if nothing has been touched."""
        if self._watch is None or self._watch.changed():
            self._read_anew()
        return [self._reading, *(torch.cat(list(map(_bytes, tensors))) for tensors in self._far.values())]

    def _read_anew(self) -> None:
        watch, counted, far = Watch(), [], defaultdict(list)

        def read_tensor(tensor: Tensor, is_weight: bool) -> Reading:
            if is_plain(tensor):
                most = _MOST_IN_A_SCALE if is_weight else _MOST_IN_A_READ_BUFFER
                if flags.is_far(tensor) and 0 < tensor.numel() <= most:
                    watch.add_measure(_layout, tensor)
                    far[tensor.device].append(tensor)
                    return [_layout(tensor)]
                if tensor.numel() <= _MOST_IN_A_SCALE:
                    watch.add_measure(Tensor.tolist, tensor)
                    return tensor.flatten().tolist()
                if not is_weight:
                    watch.add_measure(_values, tensor)
                    return [_values(tensor)]
            if not tensor.is_inference():  # which count no writes
                counted.append(tensor)
            return [_Identity(tensor)]

        self._reading = _read(self._models, watch, read_tensor) + _torch.write_counts(counted)
        watch.add_measure(_torch.write_counts, counted)
        self._far, self._watch = far, watch


def _library_weights(value: Any) -> list[Tensor]:
    """The weights of a library's own layer, which are not read whole: that would cost as much as a step."""
    if not isinstance(value, nn.Module) or not _MODEL_LIBRARIES.match(type(value).__module__):
        return []
    parameters, buffers = ([each for each in own.values() if each is not None] for own in _torch.tensor_tables(value))
    return parameters + [each for each in buffers if each.numel() > _MOST_IN_A_READ_BUFFER]


def _layout(tensor: Tensor) -> str:
    return f"{tensor.dtype} {tensor.shape} {tensor.device}"


def _bytes(tensor: Tensor) -> Tensor:
    flat = tensor.detach().resolve_conj().resolve_neg().flatten()
    return (flat if flat.stride() == (1,) else flat.clone(memory_format=torch.contiguous_format)).view(torch.uint8)


def _values(tensor: Tensor) -> str:
    return f"{tensor.dtype} {tensor.shape} {tensor.stride()} {checksum(tensor).hex()}"


def _read(root: Any, watch: Watch, read_tensor: Callable[[Tensor, bool], Reading]) -> Reading:
    reading: Reading = []
    pending, seen, weights = [root], {}, set[int]()
    while pending:
        value = pending.pop()
        if isinstance(value, SCALARS):
            reading.append(value)
        elif isinstance(value, Tensor):
            reading += read_tensor(value, id(value) in weights)
        elif isinstance(value, tuple):
            reading.append(len(value))
            pending += value
        elif id(value) not in seen:
            seen[id(value)] = value
            weights.update(map(id, _library_weights(value)))
            parts = _parts(value, watch)
            reading.append(value if parts is None else len(parts))
            pending += parts or ()
        else:
            reading.append(value if isinstance(value, type | FunctionType) else type(value))
    return reading


def _parts(value: Any, watch: Watch) -> list[Any] | None:
    """All that a value holds, which is watched from now on. None if only its identity can be compared."""
    if isinstance(value, nn.Module):
        return _attributes_of(value, watch)
    if isinstance(value, dict):
        if value and all(isinstance(each, float) for each in value.values()):
            # By value: a call with a LoRA scale multiplies these and divides them again.
            watch.add_measure(dict, value)
        else:
            watch.add_members(value.keys())
            watch.add_members(value.values())
        return [*value, *value.values()]
    if isinstance(value, list | set | deque):
        watch.add_members(value)
        return list(value)
    if isinstance(value, type):
        if _MODEL_LIBRARIES.match(value.__module__):
            return None
        watch.add_members(vars(value).values())
        return [id(value), *value.__bases__, *(item for item in vars(value).items() if _is_used(item[0]))]
    if hasattr(value, "__array_interface__") and hasattr(value, "tobytes"):
        watch.add_measure(type(value).tobytes, value)
        return [value.tobytes()]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__] if _is_users(value.__func__) else None
    if isinstance(value, FunctionType):
        return _variables_of(value, watch) if _is_users(value) else None
    if isinstance(value, ModuleType) or _MACHINERY.match(type(value).__module__):
        return None
    if hasattr(value, "__slots__") and not hasattr(value, "__dict__"):
        tables = (vars(kind).items() for kind in type(value).__mro__)
        slots = [name for table in tables for name, each in table if isinstance(each, MemberDescriptorType)]
        watch.add_reading(lambda: [getattr(value, name, None) for name in slots])
        return [type(value), *(getattr(value, name, None) for name in slots)]
    return _attributes_of(value, watch) if hasattr(value, "__dict__") else None


def _attributes_of(value: Any, watch: Watch) -> list[Any]:
    table = vars(value)
    watch.add_members(table.values())
    unused = _UNUSED_BY_A_CALL if isinstance(value, nn.Module) else ()
    # accelerate's hook gives a module new tensors for each call.
    moved = list(map(id, _torch.tensor_tables(value))) if unused and "_hf_hook" in table else ()
    names, parts = [], []
    for name, held in table.items():
        if name in unused or id(held) in moved:
            continue
        if type(held) in (dict, OrderedDict) and not held:  # as most of a module's are
            watch.add_members(held)
        else:
            names.append(name)
            parts.append(held)
    return [type(value), " ".join(names), *parts]


def _is_used(class_attribute: str) -> bool:
    return class_attribute == "__call__" or not class_attribute.startswith("__")


def _is_users(function: Any) -> bool:
    return isinstance(function, FunctionType) and _is_users_module(str(function.__globals__.get("__name__")))


def _is_users_module(name: str) -> bool:
    return not _MODEL_LIBRARIES.match(name) and name.partition(".")[0] not in (*sys.stdlib_module_names, "numpy")


def _variables_of(function: FunctionType, watch: Watch) -> list[Any]:
    """What a user's function can read: its closure, its defaults, the globals that it names, and those of modules."""
    table, cells = function.__globals__, function.__closure__ or ()
    names = list(dict.fromkeys(name for code in nested_code(function.__code__) for name in code.co_names))
    tables, pending = {id(table): table}, [*map(_held_by, cells), *map(table.get, names)]
    while pending:  # as in `settings.SCALE`
        module = pending.pop()
        if isinstance(module, ModuleType) and _is_users_module(module.__name__) and id(vars(module)) not in tables:
            tables[id(vars(module))] = vars(module)
            pending += map(vars(module).get, names)
    places = [(each, name) for each in tables.values() for name in names if name in each]

    def read() -> list[Any]:
        named = (each.get(name) for each, name in places)
        return [function.__defaults__, function.__kwdefaults__, *map(_held_by, cells), *named]

    watch.add_reading(read)
    return [function.__code__, *read()]


def _held_by(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return None
