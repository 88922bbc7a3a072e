"""A denoiser as graphs: whole, with only what cannot be traced left outside; or else block by block."""

from __future__ import annotations

import contextlib
import secrets
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from hotblocks.bundles.arguments import Arguments, by_name, call, mapped, own_copy, tensors
from hotblocks.bundles.form import Form, MisfitError, form_of
from hotblocks.bundles.graphs import Inputs, write_graph
from hotblocks.bundles.samples import SampleCalls
from hotblocks.compiler.backends import ENGINES
from hotblocks.compiler.backends.engines import Axis
from hotblocks.compiler.snapshot.block import BlockSnapshot
from hotblocks.errors import CannotCompileError
from hotblocks.model.blocks import count_weights, streamed_blocks
from hotblocks.model.components import main_weight


@dataclass
class ModelExporter:
    """Writes one denoiser's graphs into the bundle at `root`."""

    name: str
    model: nn.Module
    samples: SampleCalls
    backend: str
    root: Path
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        """Runs it eager at the two samples, and sees how its layers are called."""
        self.device = main_weight({"": self.model}).device
        self.blocks = {block.path: block.module for block in streamed_blocks(self.model) if block.path}
        weightless = {path: layer for path, layer in self.model.named_children() if not count_weights([layer])}
        self.expected, self._layer_calls = [], []
        for arguments in (self.samples.small, self.samples.usual):
            with _listening(weightless | self.blocks) as calls:
                self.expected.append(tensors(call(self.model, mapped(own_copy, arguments))))
            self._layer_calls.append(calls)

    def as_one_graph(self) -> list[dict[str, Any]]:
        samples, form = self.samples, Form(inputs=self._numbers(), outside=self._layers_outside())
        form_of(self.model, (samples.small, samples.usual), self.device, form)
        is_engine = self.backend in ENGINES
        folder = self.name if is_engine else self._new_folder(self.model)
        calls = samples.small, samples.usual, samples.large
        with _as_obstacle():
            axes = self._axes if is_engine else None
            facts = write_graph(self.model, form, calls, self.device, self.backend, self.root / folder, axes)
            largest = form.tensors(form.values(self.model, samples.large, self.device), self.device)
        try:
            form.check(largest)
        except MisfitError as error:
            self.notes.append(f"{self.name} does not reach the top of the ranges: {error}.")
        for path in form.outside:
            given = " and ".join(name for name in form.inputs if f"{name}.".startswith(f"{path}."))
            self.notes.append(f"{self.name}.{path} takes no tensor, so it runs outside the graph, which takes {given}.")
        return [{"folder": folder, "serves": [""], **facts}]

    def as_blocks(self) -> list[dict[str, Any]]:
        """Writes a graph for each kind of block. These take weights as inputs, so blocks that are alike share one."""
        small, usual = ([each for each in calls if each[0] in self.blocks] for calls in self._layer_calls)
        if not usual or [path for path, _ in small] != [path for path, _ in usual]:
            raise CannotCompileError("it has no blocks that are called alike at every size")
        graphs: list[tuple[Any, Form, dict[str, Any]]] = []
        for (path, least), (_, within) in zip(small, usual, strict=True):
            block, calls = self.blocks[path], (least, within)
            form = form_of(block, calls, self.device, Form())
            kind = BlockSnapshot(block, {}).key, replace(form)
            facts = next((old for of, made, old in graphs if of == kind and self._fits(made, block, calls)), None)
            if facts is None:
                folder = self._new_folder(block)
                with _as_obstacle():
                    written = write_graph(block, form, calls, self.device, self.backend, self.root / folder)
                graphs.append((kind, form, facts := {"folder": folder, "serves": [], **written}))
            facts["serves"] += [path] * (path not in facts["serves"])
        share = count_weights(self.blocks.values()) / max(count_weights([self.model]), 1)
        self.notes.append(f"{self.name}: its blocks hold {share:.0%} of the weights. The layers round them run eager.")
        return [facts for _, _, facts in graphs]

    def _fits(self, form: Form, block: nn.Module, calls: tuple[Arguments, Arguments]) -> bool:
        try:
            for arguments in calls:
                form.check(form.tensors(form.values(block, arguments, self.device), self.device))
        except MisfitError:
            return False
        return True

    def _new_folder(self, module: nn.Module) -> str:
        # A name is never used twice: the dynamic loader would hand back the library that it first saw there.
        return f"{self.name}/{type(module).__name__}-{secrets.token_hex(4)}"

    def _numbers(self) -> dict[str, dict[str, Any]]:
        """The numbers that become inputs: floats, such as a ControlNet's scale, and a timestep that can be one."""
        small = self.samples.small
        names = [name for name, value in small.items() if type(value) is float]
        if isinstance(timestep := small.get("timestep"), Tensor) and timestep.is_floating_point():
            names += ["timestep"] * (timestep.dtype.itemsize >= 4)
        elif isinstance(timestep, Tensor | int):
            with contextlib.suppress(RuntimeError, TypeError, IndexError):  # It is an index into a table.
                as_float = torch.as_tensor(timestep, dtype=torch.float32, device=self.device)
                result = tensors(call(self.model, mapped(own_copy, small | {"timestep": as_float})))
                names += ["timestep"] * all(map(torch.equal, result.values(), self.expected[0].values()))
        return {name: {"kind": "number"} for name in names}

    def _layers_outside(self) -> dict[str, dict[str, dict[str, Any]]]:
        """The layers with no weights that make tensors from Python sizes alone, as some rotary embeddings do."""
        found = {}
        small, usual = (dict(calls) for calls in self._layer_calls)
        counts = Counter(path for calls in self._layer_calls for path, _ in calls)
        for path in (small.keys() & usual.keys()) - self.blocks.keys():
            if counts[path] == 2 and not tensors([small[path], usual[path]]) and small[path] != usual[path]:
                found[path] = {name: self._source(small[path].get(name), usual[path][name]) for name in usual[path]}
        return dict(sorted(found.items()))

    def _source(self, least: Any, within: Any) -> dict[str, Any]:
        small, usual = self.samples.small, self.samples.usual
        if isinstance(within, torch.device):
            return {"device": None}
        if isinstance(within, bool | int | float | str | None) and least == within:
            return {"value": within}
        for name, value in usual.items():
            if not tensors([value]) and (small.get(name), value) == (least, within):
                return {"argument": name, "varies": least != within}
        for name, tensor in tensors(usual).items():
            for axis, sizes in enumerate(zip(tensors(small).get(name, tensor).shape, tensor.shape, strict=False)):
                if sizes == (least, within):
                    return {"size": [name, axis]}
        raise CannotCompileError("its own code computes with sizes that it is given as Python numbers")

    def _axes(self, samples: list[Inputs]) -> dict[str, dict[int, Axis]]:
        """Labels the free axes. ONNX takes a shared label as a promise, and equal samples may be a coincidence."""
        labels: dict[tuple[tuple[int, ...], tuple[str, ...]], str] = {}
        found: dict[str, dict[int, Axis]] = {}
        for name in samples[0]:
            found[name] = {}
            for at, sizes in enumerate(zip(*(inputs[name].shape for inputs in samples), strict=True)):
                if sizes[0] != sizes[1]:
                    terms = self.samples.terms.get((name, at), [])
                    label = terms[0] if len(terms) == 1 else "patches" if terms == ["height", "width"] else "length"
                    alike = [key for key in labels if key[0] == sizes]
                    key = alike[0] if not terms and len(alike) == 1 else (sizes, tuple(terms))
                    if key not in labels:
                        taken = sum(other.partition("_")[0] == label for other in labels.values())
                        labels[key] = f"{label}_{taken + 1}" if taken else label
                    found[name][at] = Axis(labels[key], min(sizes), max(sizes))
        return found


@contextlib.contextmanager
def _listening(layers: Mapping[str, nn.Module]) -> Iterator[list[tuple[str, Arguments]]]:
    """Collects the layers' calls in order, with tensors that have a shape and take no memory."""
    calls: list[tuple[str, Arguments]] = []
    paths = {layer: path for path, layer in layers.items()}

    def hollow(_: str, leaf: Any) -> Any:
        return leaf.new_zeros(()).expand(leaf.shape) if isinstance(leaf, Tensor) else leaf

    def note(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if layer in paths:
            calls.append((paths[layer], mapped(hollow, by_name(layer, args, kwargs))))

    with contextlib.ExitStack() as hooks:
        for layer in paths:
            hooks.enter_context(layer.register_forward_pre_hook(note, with_kwargs=True))
        yield calls


@contextlib.contextmanager
def _as_obstacle() -> Iterator[None]:
    try:
        yield
    except MisfitError as error:
        raise CannotCompileError(f"its arguments have other forms at other sizes ({error})") from error
