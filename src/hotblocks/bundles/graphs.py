"""One graph of a bundle: traced from a module at two calls, written into a folder, and read from it again."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from hotblocks import _torch
from hotblocks.bundles import conditions
from hotblocks.bundles.arguments import Arguments, call, filled, mapped, outline, parameters, tensors
from hotblocks.bundles.attributes import layout
from hotblocks.bundles.form import Form, MisfitError
from hotblocks.bundles.identity import named_tensors
from hotblocks.compiler.backends import BACKENDS, ENGINES, tune
from hotblocks.compiler.backends.engines import Axis, Interface, Weightless, program_of
from hotblocks.compiler.build import stage
from hotblocks.compiler.call import Call, as_real
from hotblocks.compiler.guards import collect_guards
from hotblocks.compiler.rewrites import rewrite
from hotblocks.compiler.snapshot.block import BlockSnapshot
from hotblocks.compiler.tracing import trace
from hotblocks.errors import CannotCompileError

Inputs = dict[str, Tensor]


def plain_copy(model: nn.Module, *, detaches: bool = True) -> nn.Module:
    """A copy of a model that shares its contiguous weights, and runs its own code whatever was installed in it."""
    copy = _torch.shallow_copy(model)
    _torch.undo_compile_in_place(copy)
    for name in ("forward", "_hotblocks", "_hf_hook", "_diffusers_hook"):
        vars(copy).pop(name, None)
    for table in (*_torch.tensor_tables(copy), vars(copy)) if detaches else ():
        table.update({name: each.detach().contiguous() for name, each in table.items() if isinstance(each, Tensor)})
    children = _torch.child_table(copy)
    children.update({name: plain_copy(each, detaches=detaches) for name, each in children.items() if each is not None})
    return copy


def write_graph(
    module: nn.Module,
    form: Form,
    calls: Sequence[Arguments],
    device: torch.device,
    backend: str,
    folder: Path,
    axes: Callable[[list[Inputs]], dict[str, dict[int, Axis]]] | None = None,
) -> dict[str, Any]:
    """Traces and writes one graph, and returns its facts for the manifest.

    `calls` are the samples, smallest first. With `axes`, which names their free axes, the weights go in as well.
    """
    samples = [form.tensors(form.values(module, arguments, device), device) for arguments in calls]
    flat = Flat(module, form, calls[1], device)
    free = [[at for at, size in enumerate(wanted["shape"]) if size is None] for wanted in form.inputs.values()]
    with stage("tracing"):
        traced = trace(
            BlockSnapshot(flat, {}), Call(tuple(map(torch.empty_like, samples[1].values())), {}), symbolic=free
        )
        rewrites = rewrite(traced.graph, backend)
    weights = named_tensors(flat.module)
    smallest = {name: as_real(tensor) for name, tensor in samples[0].items()}
    is_free = [at in each for tensor, each in zip(smallest.values(), free, strict=True) for at in range(tensor.ndim)]

    def settle_conditions() -> None:
        with stage("tracing"):
            form.conditions = conditions.from_guards(collect_guards(traced.inputs), smallest, is_free)
            if unmet := conditions.unmet(form.conditions, smallest):
                raise CannotCompileError(f"its graph does not reach the bottom of the ranges: it needs {unmet}")

    settle_conditions()  # before the slow part
    folder.mkdir(parents=True, exist_ok=True)
    with stage(f"the {backend} back end"):
        if axes is None:
            BACKENDS[backend].build(traced.graph, folder, "default")
            if device.type == "cuda":
                tune(backend, folder, [*map(as_real, (*weights.values(), *samples[1].values()))])
        else:
            names = [name if name[:1].isalpha() else f"output.{name}".rstrip(".") for name in flat.seen["names"]]
            interface = Interface(axes(samples), [f"out_{name}" if name in form.inputs else name for name in names])
            program = program_of(traced.graph, {name: as_real(each) for name, each in weights.items()}, interface)
            ENGINES[backend].write(program, interface, folder)
    settle_conditions()  # Inductor adds its own.
    filled(flat.seen["outline"], iter(flat.seen["names"]), type(module))
    return {
        "weights": None if axes else {name: layout(weight) for name, weight in weights.items()},
        "form": asdict(form),
        "result": flat.seen["outline"],
        "rewrites": rewrites,
    }


class LoadedGraph:
    """One graph of a bundle, read from its folder."""

    def __init__(self, facts: Mapping[str, Any], backend: str, folder: Path, device: torch.device) -> None:
        self.form, self._facts, self._device = Form(**facts["form"]), facts, device
        self._fitting: set[Any] = set()
        self._holds_weights = facts["weights"] is None
        self._code = ENGINES[backend].read(folder, device) if self._holds_weights else BACKENDS[backend].load(folder)

    def named_inputs(self, module: nn.Module, arguments: Arguments) -> Inputs:
        return self.form.tensors(self.form.values(module, arguments, self._device), self._device)

    def inputs(self, module: nn.Module, arguments: Arguments) -> list[Tensor]:
        """The graph's inputs for a call. Raises MisfitError if they do not fit, as compiled code checks nothing."""
        inputs = self.named_inputs(module, arguments)
        signature = tuple((tensor.dtype, tensor.shape) for tensor in inputs.values())
        if signature not in self._fitting:
            self.form.check(inputs)
            self._fitting.add(signature)
        return list(map(as_real, inputs.values()))

    def function(self, module: nn.Module, inputs: list[Tensor]) -> _torch.Function:
        """The graph as a function of its inputs, with this module's weights unless it holds its own."""
        found, weights, code = named_tensors(module), [], self._code
        for name, wanted in (self._facts["weights"] or {}).items():
            if name not in found or layout(found[name]) != wanted:
                raise MisfitError(f"it needs each {type(module).__name__} to have {name} in {wanted}")
            weights.append(as_real(_torch.unowned(found[name]).contiguous()))
        if isinstance(code, Weightless):
            return code.bind([*weights, *inputs], range(len(weights)))
        return lambda given: code([*weights, *given])

    def result(self, module: nn.Module, arguments: Arguments, outputs: Sequence[Tensor]) -> Any:
        result = filled(self._facts["result"], iter(outputs), type(module))
        declared = parameters(module).parameters.get("return_dict")
        wants_tuple = declared is not None and not arguments.get("return_dict", declared.default)
        return tuple(result.values()) if wants_tuple and isinstance(result, dict) else result


class Flat(nn.Module):
    """The module as a function of a form's inputs."""

    def __init__(
        self, module: nn.Module, form: Form, arguments: Arguments, device: torch.device, *, detaches: bool = True
    ) -> None:
        super().__init__()
        self.module, self.form = plain_copy(module, detaches=detaches), form
        self.seen: dict[str, Any] = {}  # shared with the copy that is traced
        self.outside = {path: form.run_outside(path, module, arguments, device) for path in form.outside}
        self.arguments = arguments | dict.fromkeys(form.unread, _Unread())
        if "return_dict" in parameters(module).parameters:
            self.arguments["return_dict"] = True  # for the outputs' names
        if not detaches:  # It is kept for long, and only the names of this call's tensors matter.
            self.arguments, self.outside = (mapped(_without_tensor, each) for each in (self.arguments, self.outside))
        for path in form.outside:
            self.module.set_submodule(path, _Given())

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        given = {
            name: tensor.shape[0] if wanted["kind"] == "length" else tensor
            for (name, wanted), tensor in zip(self.form.inputs.items(), inputs, strict=True)
        }
        for path, result in self.outside.items():
            vars(self.module.get_submodule(path))["results"] = [mapped(given.get, result, path)]
        with _KeepingSizesFree():
            result = call(self.module, mapped(given.get, self.arguments))
        outputs = tensors(result)
        self.seen.update(outline=outline(result), names=list(outputs))
        return tuple(outputs.values())

    def once(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        """A call that leaves none of its inputs behind."""
        try:
            return self.forward(*inputs)
        finally:
            for path in self.outside:
                vars(self.module.get_submodule(path)).pop("results", None)


def _without_tensor(_: str, leaf: Any) -> Any:
    return None if isinstance(leaf, Tensor) else leaf


class _KeepingSizesFree(TorchFunctionMode):
    """A mode that keeps `torch.as_tensor(size)` from fixing the size, as Qwen's would a masked prompt's length."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.as_tensor and len(args) == 1 and isinstance(args[0], torch.SymInt):
            return torch.full((), args[0], **{"dtype": torch.int64, **(kwargs or {})})
        return func(*args, **(kwargs or {}))


class _Given(nn.Module):
    """Stands in for a layer that runs outside the graph, and returns that layer's result."""

    results: list[Any]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.results[0]


class _Unread:
    """Stands in for an argument that a graph must not depend on, and raises if the code uses it."""

    def _refuse(self, *_: Any) -> Any:
        raise CannotCompileError("its own code computes with sizes that it is given as Python numbers")

    __bool__ = __len__ = __iter__ = __getitem__ = __index__ = __eq__ = _refuse
    __hash__ = object.__hash__
