"""How a module's arguments become the inputs of a bundle's graph, and which arguments that graph can serve."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from hotblocks.bundles import conditions
from hotblocks.bundles.arguments import Arguments, call, leaves, parameters, tensors
from hotblocks.compiler.call import as_real
from hotblocks.compiler.snapshot.values import SCALARS
from hotblocks.dtypes import dtype_name, dtype_named
from hotblocks.errors import CannotCompileError


class MisfitError(Exception):
    """How a call differs from those that a graph was made for."""


@dataclass
class Form:
    """The inputs, constants and size conditions of one graph. Its fields are saved as JSON, as part of the format."""

    # Each has a dtype, a shape with None where it is free, and a kind: a "tensor" as it is, a "number" that is cast
    # to that dtype, or an int that becomes the "length" of a tensor.
    inputs: dict[str, dict[str, Any]] = field(default_factory=dict)
    constants: dict[str, str] = field(default_factory=dict)  # the other arguments that are not at their defaults
    # Layers that run in Python before the graph, with the source of each of their arguments.
    outside: dict[str, dict[str, dict[str, Any]]] = field(default_factory=dict)
    conditions: list[str] = field(default_factory=list)

    @property
    def unread(self) -> set[str]:
        """The arguments that only the layers outside get to see."""
        return {
            source["argument"] for each in self.outside.values() for source in each.values() if source.get("varies")
        }

    def values(self, module: nn.Module, arguments: Arguments, device: torch.device) -> dict[str, Any]:
        """Every leaf that matters by its name, with the results of the layers outside."""
        declared, unread = parameters(module).parameters, self.unread | {"return_dict"}
        defaults = {name: declared[name].default for name in self.inputs if name in declared}
        found = leaves({name: value for name, value in (defaults | arguments).items() if name not in unread})
        for name in found.keys() & declared.keys() - self.inputs.keys():
            if not isinstance(value := found[name], Tensor) and repr(value) == repr(declared[name].default):
                del found[name]
        for path in self.outside:
            found |= leaves(self.run_outside(path, module, arguments, device), path)
        return found

    def run_outside(self, path: str, module: nn.Module, arguments: Arguments, device: torch.device) -> Any:
        def fetch(source: dict[str, Any]) -> Any:
            if "size" in source:
                return tensors(arguments)[source["size"][0]].shape[source["size"][1]]
            return arguments.get(source["argument"]) if "argument" in source else source.get("value", device)

        return call(module.get_submodule(path), {name: fetch(source) for name, source in self.outside[path].items()})

    def tensors(self, values: dict[str, Any], device: torch.device) -> dict[str, Tensor]:
        """The graph's inputs, all on its device. Whether they are what it takes is for `check` to say."""
        found = {}
        for name, wanted in self.inputs.items():
            value = values.get(name)
            if wanted["kind"] == "number" and isinstance(value, int | float | Tensor):
                value = torch.as_tensor(value, dtype=dtype_named(wanted["dtype"]))
            elif wanted["kind"] == "length" and type(value) is int and value >= 0:
                value = torch.empty(value, dtype=torch.uint8)
            if not isinstance(value, Tensor):
                raise MisfitError(
                    f"it was made for a call with a tensor as {name}, and this one has it {_brief(value)}"
                )
            found[name] = value.to(device).contiguous()
        given = {name: _brief(value) for name, value in values.items() if name not in self.inputs}
        for name in sorted({name for name, _ in given.items() ^ self.constants.items()}):
            then, now = (table.get(name, "left out") for table in (self.constants, given))
            raise MisfitError(f"it was made for a call with {name} {then}, and this one has it {now}")
        return found

    def check(self, inputs: dict[str, Tensor]) -> None:
        for name, wanted in self.inputs.items():
            tensor, shape = inputs[name], wanted["shape"]
            if dtype_name(tensor.dtype) != wanted["dtype"]:
                raise MisfitError(f"it takes {name} in {wanted['dtype']}, not {dtype_name(tensor.dtype)}")
            if len(shape) != tensor.ndim or any(a not in (None, b) for a, b in zip(shape, tensor.shape, strict=True)):
                takes = ", ".join("any" if size is None else str(size) for size in shape)
                raise MisfitError(f"it takes {name} with the shape [{takes}], not {list(tensor.shape)}")
        if unmet := conditions.unmet(self.conditions, {name: as_real(tensor) for name, tensor in inputs.items()}):
            raise MisfitError(f"it needs {unmet}")


def form_of(module: nn.Module, calls: tuple[Arguments, Arguments], device: torch.device, form: Form) -> Form:
    """Completes `form`. What differs between the two calls is free, and what they share is fixed."""
    small, usual = (form.values(module, arguments, device) for arguments in calls)
    for name in sorted(small.keys() ^ usual.keys()):
        raise CannotCompileError(f"its argument {name} is there at some sizes only")
    kinds, form.inputs = {name: wanted["kind"] for name, wanted in form.inputs.items()}, {}
    for name, value in usual.items():
        other = small[name]
        if kinds.get(name) == "number":
            value, other = (torch.as_tensor(each, dtype=torch.float32) for each in (value, other))
        if isinstance(value, Tensor) and isinstance(other, Tensor) and value.ndim == other.ndim:
            shape = [size if size == least else None for size, least in zip(value.shape, other.shape, strict=True)]
            form.inputs[name] = {"kind": kinds.get(name, "tensor"), "dtype": dtype_name(value.dtype), "shape": shape}
        elif type(value) is int and type(other) is int and 0 < other < value:
            form.inputs[name] = {"kind": "length", "dtype": "uint8", "shape": [None]}
        elif not isinstance(value, SCALARS):
            raise CannotCompileError(f"its argument {name} is a {type(value).__name__}, which a graph cannot take")
        elif _brief(value) != _brief(other):
            raise CannotCompileError(f"its argument {name} changes with the size, and is no tensor")
        else:
            form.constants[name] = _brief(value)
    return form


def _brief(value: Any) -> str:
    if isinstance(value, torch.device):
        return "as a device"
    return f"as {value!r}" if isinstance(value, SCALARS) else f"as a {type(value).__name__}"
