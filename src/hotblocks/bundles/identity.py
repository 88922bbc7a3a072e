"""Whether a model is still the one that a bundle was made from.

The compiler's own keys would not do: they change with Python, with diffusers and with hotblocks, and a bundle must not.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import json
import math
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hotblocks import _torch
from hotblocks.bundles.attributes import Describer, fingerprint
from hotblocks.compiler.binding import WeightWatch
from hotblocks.compiler.call import as_real
from hotblocks.compiler.snapshot.block import is_plain
from hotblocks.compiler.snapshot.code import read_code
from hotblocks.compiler.snapshot.values import OUTSIDE
from hotblocks.compiler.snapshot.watch import Watch
from hotblocks.dtypes import dtype_name
from hotblocks.memory.streamed import StreamedTensor
from hotblocks.model.chain import Chain, own_forward

_IDLE = {*OUTSIDE, "gradient_checkpointing", "lora_scale", "peft_config", "_chunk_size", "_chunk_dim"}
_UNREAD = {*_IDLE, *_torch.MODULE_BOOKKEEPING, "_internal_dict", "_is_hf_initialized", "_original_forward"}
_UNREAD |= {"_attention_backend", "_gradient_checkpointing_func"}  # A bundle has its own kernels, and no gradients.
_MOST_SKETCHED = 2**18
_ROUNDING = 0.01  # of a computed tensor's norm, which is room for one that went through bfloat16


def named_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Parameters, buffers and plain tensor attributes, in the order of a `BlockSnapshot`'s weights."""
    return {
        f"{path}.{name}".lstrip("."): table[name]
        for path, layer in model.named_modules(remove_duplicate=False)
        for table in (*_torch.tensor_tables(layer), vars(layer))
        for name in sorted(table)
        if isinstance(table[name], Tensor)
    }


def mode_obstacle() -> str | None:
    for mode in _torch.function_modes():
        if _torch.device_set_by(mode) is None:
            return f"the function mode {type(mode).__name__} has to see each operation. Call the model outside it"
    return None


def obstacle(model: nn.Module, *, may_stream: bool = False) -> str | None:
    """Why a bundle cannot stand for this model: a hook, a LoRA or the like, which a graph would leave out."""
    if reason := mode_obstacle():
        return reason
    if any(_torch.global_hook_tables()):
        return "a forward hook on every module has to run at each call. Remove it"
    for path, layer in list(model.named_modules())[1:]:
        if _torch.child_table(layer).keys() & {"lora_A", "lora_deltas"}:
            return f"{path} has a LoRA. Unload it, or export a model into which it was fused and then unloaded"
        if any(_torch.hook_tables(layer)):
            return f"a forward hook on {path} has to run at each call. Remove it"
        if not isinstance(forward := layer.forward, Chain) and forward != own_forward(layer):
            return f"{path}.forward was replaced, as offloading and casting hooks do. Remove that hook"
    for name, weight in named_tensors(model).items():
        if not is_plain(weight) and not (may_stream and type(weight) is StreamedTensor):
            return f"{name} is streamed, offloaded or quantised. Use plain weights in memory (see hotblocks.restore)"
    return None


class Identity:
    """The fingerprints of a model's weights and attributes, as they will be once each tensor is `placed`."""

    def __init__(self, model: nn.Module, placed: Callable[[Tensor], Tensor] = lambda tensor: tensor) -> None:
        self._model, self._placed, tensors = model, placed, named_tensors(model)
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            texts = pool.map(lambda tensor: fingerprint(placed(tensor)), tensors.values())
            self.weights = dict(zip(tensors, texts, strict=True))
        self.attributes = Attributes(model)

    def to_json(self) -> dict[str, Any]:
        """The identity as stored. Tensors in no checkpoint, such as rotary tables, vary a little, and are sketched."""
        saved, tensors = self._model.state_dict(keep_vars=True), named_tensors(self._model)
        return {
            "weights": {name: text for name, text in self.weights.items() if name in saved},
            "computed": {name: _sketch(self._placed(each)) for name, each in tensors.items() if name not in saved},
            "computed_exactly": {name: text for name, text in self.weights.items() if name not in saved},
            "settings": self.attributes.settings,
            "objects": self.attributes.objects,
            "private": self.attributes.private,
            "foreign": self.attributes.is_foreign,
        }


class Attributes:
    """The attributes of each layer and helper, as text by name. None counts as absent."""

    def __init__(self, model: nn.Module) -> None:
        self.watch, self.settings = Watch(), settings_of(model)
        self.objects: dict[str, str] = {}  # the public ones that are no JSON
        self.private: dict[str, str] = {}  # the private ones that are no numbers
        describer = Describer(self.watch, {layer: path for path, layer in model.named_modules()})
        owners = list(_owners(model))
        for path, owner in owners:
            describer.meet(type(owner))
            self.watch.add_measure(type, owner)
            self.watch.add_members(vars(owner).values())
            is_config = isinstance(owner, dict)
            if is_config:  # It holds each setting twice, as an item and as an attribute, and either can be assigned.
                self.watch.add_members(owner.values())
            for name, value in vars(owner).items():
                if name in _UNREAD or value is None or (is_config and name[0] == "_"):
                    continue
                label = f"{path}.{name}".lstrip(".")
                if isinstance(owner, nn.Module) and (
                    isinstance(value, Tensor) or (name[0] != "_" and _is_helper(value))
                ):
                    continue  # a weight, or an owner itself
                text = describer.describe(value)
                if label not in self.settings or (is_config and text != describer.describe(owner.get(name))):
                    (self.private if name[0] == "_" else self.objects)[label] = text
        self.code = read_code(frozenset(type(owner) for _, owner in owners))
        self.tensors = describer.tensors
        self.is_foreign = describer.has_met_foreign_code or self.code.foreign is not None

    def that_code_reads(self, private: Mapping[str, str]) -> dict[str, str]:
        """The private attributes that the model's code names. The others are records of how it was loaded."""
        names = self.code.names
        return {name: text for name, text in private.items() if self.is_foreign or name.rpartition(".")[2] in names}


class ChangeDetector:
    """Tells cheaply, before each call, whether a module may have changed."""

    def __init__(self, module: nn.Module) -> None:
        self._module, attributes = module, Attributes(module)
        self._watch, self.code = attributes.watch, attributes.code
        for table in _torch.global_hook_tables():
            self._watch.add_members(table.keys())
        for layer in module.modules():
            for table in _torch.hook_tables(layer):
                self._watch.add_members(table.keys())
            for members in (_torch.child_table(layer), *_torch.tensor_tables(layer)):
                self._watch.add_members(members.values())
        self._weights, self._held = list(named_tensors(module).values()), attributes.tensors
        self._values, self._held_values = WeightWatch(self._weights), WeightWatch(self._held)

    def may_have_changed(self) -> bool:
        if self._watch.changed() or self.code.watch.changed():
            return True
        return not (self._values.holds_for(self._weights) and self._held_values.holds_for(self._held))

    def has_same_weights(self) -> bool:
        return self._values.holds_for(list(named_tensors(self._module).values()))


def settings_of(model: nn.Module) -> dict[str, str]:
    """The class of each layer and processor, its public attributes that are JSON, and its private numbers."""
    found = {}
    for path, owner in _owners(model):
        found[f"{path}.__class__".lstrip(".")] = type(owner).__name__
        for name, value in owner.items() if isinstance(owner, dict) else vars(owner).items():
            if (name[0] != "_" or type(value) in (int, float)) and name not in _IDLE and value is not None:
                with contextlib.suppress(TypeError, ValueError):
                    found[f"{path}.{name}".lstrip(".")] = json.dumps(value, sort_keys=True, default=_as_json)
    return found


def other_weights(then: Mapping[str, str], now: Mapping[str, str]) -> str | None:
    if not (names := [name for name in {**then, **now} if then.get(name) != now.get(name)]):
        return None
    before, after = (table.get(names[0], "absent").partition(" #")[0] for table in (then, now))
    how = "has other values" if before == after else f"was {before} and is {after}"
    return f"it was made for other weights: {names[0]} {how}" + f", and {len(names) - 1} more differ" * (len(names) > 1)


def other_computed(then: Mapping[str, list[float]], now: Mapping[str, list[float]]) -> str | None:
    for name in (name for name in then if name in now):
        if math.dist(then[name], now[name]) > _ROUNDING * then[name][0]:
            return f"it was made for other weights: {name}, which no checkpoint holds, has other values"
    return None


def other_settings(then: Mapping[str, str], now: Mapping[str, str]) -> str | None:
    for name in {**then, **now}:
        if then.get(name) != now.get(name):
            before, after = (table.get(name, "unset")[:60] for table in (then, now))
            return f"it was made when {name.removesuffix('.__class__')} was {before}, and that is now {after}"
    return None


def _owners(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """The layers, diffusers' configs, and the helpers that layers call, such as attention processors."""
    for path, layer in model.named_modules():
        yield path, layer
        for name, value in vars(layer).items():
            if name == "_internal_dict":
                yield f"{path}.config", value
            elif name[0] != "_" and name not in _IDLE and _is_helper(value):
                yield f"{path}.{name}", value


def _is_helper(value: Any) -> bool:
    return callable(value) and hasattr(value, "__dict__") and not hasattr(value, "__name__")  # no function or class


def _as_json(value: Any) -> Any:
    """A value that JSON lacks. A function goes by its bare name, since releases move it between modules."""
    if inspect.isroutine(value) or inspect.isclass(value):
        return getattr(value, "__name__", "")
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, torch.dtype):
        return dtype_name(value)
    raise TypeError


def _sketch(tensor: Tensor) -> list[float]:
    """Its norm and four projections on noise-like signs. Two sketches are about as far apart as their tensors."""
    flat = as_real(tensor.detach()).reshape(-1)
    step = 1 + len(flat) // _MOST_SKETCHED
    while step > 1 and math.gcd(step, len(flat)) > 1:  # so as to meet every column
        step += 1
    values = flat[::step].cpu().float().nan_to_num(0, 1, -1).double()
    squares = torch.arange(len(values), dtype=torch.float64, device="cpu").square()
    return [float(values.norm()), *(float(values @ (rate * squares).cos()) for rate in (1, 2, 3, 5))]
