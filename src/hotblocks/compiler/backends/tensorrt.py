"""TensorRT, through Torch-TensorRT. Written against its source for 2.13 and 2.14; it has never run on a GPU."""

from __future__ import annotations

import contextvars
import functools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram

from hotblocks._torch import Function
from hotblocks.compiler.backends import eager
from hotblocks.compiler.backends.engines import Axis, Interface, Weightless, as_program, example_sizes, missing_extra

ENGINE, BINDINGS = "model.engine", "bindings.json"
# More keywords for `torch_tensorrt.dynamo.compile`, such as `optimization_level`.
settings: contextvars.ContextVar[dict[str, Any] | None] = contextvars.ContextVar("tensorrt_settings", default=None)


def why_unusable(device: torch.device) -> str | None:
    if device.type != "cuda":
        return f'the tensorrt back end needs an NVIDIA GPU, and the model is on {device}. Use device="cuda"'
    return missing_extra("tensorrt", "torch-tensorrt")


def build(graph: fx.GraphModule, folder: Path, mode: str) -> None:
    """Stores only the graph, since an engine holds its weights."""
    eager.build(graph, folder, mode)


def load(folder: Path) -> Weightless:
    return Weightless(functools.partial(_bind, eager.load(folder)))


def write(program: ExportedProgram, interface: Interface, folder: Path) -> None:
    """Writes one plain engine, since Torch-TensorRT's own file format is a pickle."""
    compiled = _compile(program, list(interface.inputs.values()), require_full_compilation=True)
    calls = [node for node in compiled.graph.find_nodes(op="call_module", sort=False) if "_run_on_acc" in node.name]
    inputs = compiled.graph.find_nodes(op="placeholder")
    if len(calls) != 1 or not set(calls[0].args) <= set(inputs):
        raise RuntimeError("Torch-TensorRT left part of the model outside its engine")
    engine = compiled.get_submodule(calls[0].target)
    bindings = {
        "format_version": 1,
        "inputs": dict(zip(engine.input_binding_names, map(inputs.index, calls[0].args), strict=True)),
        "outputs": engine.output_binding_names,
        # The engine's outputs come in the order of computing. One alone is returned as it is, with no `getitem`.
        "order": [0 if node is calls[0] else node.args[1] for node in compiled.graph.output_node().args[0]],
    }
    (folder / ENGINE).write_bytes(engine.serialized_engine)
    (folder / BINDINGS).write_text(json.dumps(bindings, indent=1), encoding="utf-8")


def read(folder: Path, device: torch.device) -> Function:
    import torch_tensorrt

    bindings = json.loads((folder / BINDINGS).read_bytes())
    with torch.cuda.device(device):
        engine = torch_tensorrt.runtime.TorchTensorRTModule(
            serialized_engine=(folder / ENGINE).read_bytes(),
            input_binding_names=list(bindings["inputs"]),
            output_binding_names=bindings["outputs"],
        )

    def run(tensors: list[Tensor]) -> list[Tensor]:
        outputs = engine(*(tensors[at] for at in bindings["inputs"].values()))
        return [outputs if isinstance(outputs, Tensor) else outputs[at] for at in bindings["order"]]

    return run


def _bind(function: Function, tensors: list[Tensor], constants: Sequence[int]) -> Function:
    program = as_program(function, tensors, {at: f"weight_{at}" for at in constants})
    compiled = _compile(program, [{}] * (len(tensors) - len(constants)))
    return lambda inputs: compiled(*inputs)


def _compile(program: ExportedProgram, ranges: list[dict[int, Axis]], **keywords: Any) -> Any:
    import torch_tensorrt

    fakes = {node.name: node.meta["val"] for node in program.graph.find_nodes(op="placeholder")}
    inputs = []
    for name, axes in zip(program.graph_signature.user_inputs, ranges, strict=True):
        usual = example_sizes(fakes[name].shape)
        shapes = {
            "min_shape": [axes[at].least if at in axes else size for at, size in enumerate(usual)],
            "opt_shape": usual,
            "max_shape": [axes[at].most if at in axes else size for at, size in enumerate(usual)],
        }
        inputs.append(torch_tensorrt.Input(**(shapes if axes else {"shape": usual}), dtype=fakes[name].dtype))
    keywords = {
        "device": next(iter(fakes.values())).device,
        "truncate_double": True,  # TensorRT has no float64, in which Flux computes its rotary angles.
        **(settings.get() or {}),
        **keywords,
    }
    return torch_tensorrt.dynamo.compile(program, arg_inputs=inputs, **keywords)
