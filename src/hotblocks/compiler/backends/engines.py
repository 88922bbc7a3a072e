"""What ONNX Runtime, OpenVINO and TensorRT have in common: they are fast only with the weights as constants."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.export import Dim, ExportedProgram

from hotblocks import _torch
from hotblocks._torch import Function


@dataclass(frozen=True)
class Weightless:
    """An engine's graph without its weights. `bind` fixes some of a call's tensors, and takes the rest as inputs."""

    bind: Callable[[list[Tensor], Sequence[int]], Function]


class Axis(NamedTuple):
    """A dynamic axis of an exported file's input: its name and its range."""

    label: str
    least: int
    most: int


@dataclass(frozen=True)
class Interface:
    """How an exported file looks from outside: each input's dynamic axes by its name, and the outputs' names."""

    inputs: dict[str, dict[int, Axis]]
    outputs: list[str]


def missing_extra(extra: str, *packages: str) -> str | None:
    if all(importlib.util.find_spec(package.replace("-", "_")) for package in packages):
        return None
    return (
        f"the {extra} back end is not installed. "
        f'Run `pip install {" ".join(packages)}`, or `pip install ".[{extra}]"` in a clone of hotblocks'
    )


def as_program(
    function: Function,
    tensors: Sequence[Tensor],
    constants: Mapping[int, str],
    dynamic: Sequence[dict[int, Any]] = (),
) -> ExportedProgram:
    """Exports a function. It holds the tensors that `constants` names, and takes the rest, with `dynamic` axes."""

    class Bound(nn.Module):
        """The function as a module, with the constants as its buffers."""

        def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
            given = iter(inputs)
            operands = [
                self.get_buffer(constants[at]) if at in constants else next(given) for at in range(len(tensors))
            ]
            return tuple(function(operands))

    module = Bound().eval()
    for at, name in constants.items():
        *path, last = name.split(".")
        owner: nn.Module = module
        for step in path:
            if not hasattr(owner, step):
                owner.add_module(step, nn.Module())
            owner = owner.get_submodule(step)
        owner.register_buffer(last, tensors[at].detach())
    inputs = tuple(tensor for at, tensor in enumerate(tensors) if at not in constants)
    sizes = (tuple(dynamic),) if any(dynamic) else None
    return torch.export.export(module, inputs, dynamic_shapes=sizes, strict=False)


def program_of(
    graph: fx.GraphModule, weights: Mapping[str, Tensor] | None = None, interface: Interface | None = None
) -> ExportedProgram:
    """A traced graph, with its first inputs fixed to `weights` and the rest kept within the interface's ranges."""
    weights = weights or {}
    fakes = _torch.fake_inputs(graph)[len(weights) :]
    inputs, dynamic = [], []
    for fake, ranges in zip(fakes, interface.inputs.values() if interface else [{}] * len(fakes), strict=True):
        layout = example_sizes(fake.shape), example_sizes(fake.stride())
        inputs.append(torch.empty_strided(*layout, dtype=fake.dtype, device=fake.device))
        # Torch-TensorRT takes an engine's ranges from the program.
        bounded = {at: Dim.AUTO(min=axis.least, max=axis.most) for at, axis in ranges.items()}
        dynamic.append({at: bounded.get(at, Dim.AUTO) for at, size in enumerate(fake.shape) if _is_free(size)})
    return as_program(lambda tensors: graph(*tensors), [*weights.values(), *inputs], dict(enumerate(weights)), dynamic)


def example_sizes(sizes: Sequence[int | torch.SymInt]) -> list[Any]:
    """The sizes that were traced at. `int` would fix a symbolic size to its example for good."""
    return [size.node.hint if isinstance(size, torch.SymInt) else size for size in sizes]


def _is_free(size: int | torch.SymInt) -> bool:
    return isinstance(size, torch.SymInt) and bool(size.node.expr.free_symbols)
