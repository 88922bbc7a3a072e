"""OpenVINO on the CPU, through its PyTorch front end, which keeps attention as one operation."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram

from hotblocks._torch import Function
from hotblocks.compiler.backends.engines import Interface, Weightless, missing_extra, program_of
from hotblocks.compiler.rewrites.editing import calls_to, replace
from hotblocks.errors import CannotCompileError

aten = torch.ops.aten
MODEL, WEIGHTS = "model.xml", "model.bin"
_TYPES = {
    torch.float64: "f64",
    torch.float32: "f32",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.int64: "i64",
    torch.int32: "i32",
    torch.int16: "i16",
    torch.int8: "i8",
    torch.uint8: "u8",
    torch.bool: "boolean",
}


def library() -> Any:
    """openvino, with its telemetry off. Importing it would send an event, and write an id into the user's home."""
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
    import openvino

    return openvino


def why_unusable(device: torch.device) -> str | None:
    if device.type != "cpu":
        return f'the openvino back end runs on the CPU only, and the model is on {device}. Use device="cpu"'
    return missing_extra("openvino", "openvino")


def build(graph: fx.GraphModule, folder: Path, mode: str) -> None:
    library().save_model(_convert(program_of(graph)), folder / MODEL, compress_to_fp16=False)


def load(folder: Path) -> Weightless:
    return Weightless(functools.partial(_bind, (folder / MODEL).read_bytes(), (folder / WEIGHTS).read_bytes()))


def write(program: ExportedProgram, interface: Interface, folder: Path) -> None:
    model = _convert(program)
    for port, name in zip((*model.inputs, *model.outputs), (*interface.inputs, *interface.outputs), strict=True):
        port.get_tensor().set_names({name})
    library().save_model(model, folder / MODEL, compress_to_fp16=False)


def read(folder: Path, device: torch.device) -> Function:
    return _start(_core().read_model(folder / MODEL, folder / WEIGHTS))


@functools.cache
def _core() -> Any:
    return library().Core()


def _convert(program: ExportedProgram) -> Any:
    openvino = library()
    _split_by_slicing(program.graph)
    try:
        model = openvino.convert_model(program)
    except openvino.frontend.OpConversionFailure as error:
        summary = str(error).rpartition("Summary:")[2].replace("-- ", "").split()
        raise CannotCompileError(f"OpenVINO cannot convert it ({' '.join(summary)[:300]})") from error
    fakes = {node.name: node.meta["val"] for node in program.graph.find_nodes(op="placeholder")}
    # The front end leaves every size open, and fixed ones make faster code.
    for parameter, name in zip(model.get_parameters(), program.graph_signature.user_inputs, strict=True):
        sizes = [size if isinstance(size, int) else -1 for size in fakes[name].shape]
        parameter.set_partial_shape(openvino.PartialShape(sizes))
    model.validate_nodes_and_infer_types()
    return model


def _split_by_slicing(graph: fx.Graph) -> None:
    """Turns splits of a symbolic size into slices. The front end has only fixed splits, and models halve batches."""

    def part(tensor: Any, size: Any, axis: int, index: int) -> Any:
        return aten.slice.Tensor(tensor, axis, size * index, size * (index + 1))

    for node in calls_to(graph, aten.split.Tensor):
        if isinstance(node.args[1], fx.Node):
            for user in list(node.users):
                replace(user, part, *node.args[:2], (*node.args, 0)[2], user.args[1])
            graph.erase_node(node)


def _bind(graph: bytes, numbers: bytes, tensors: list[Tensor], constants: Sequence[int]) -> Function:
    model = _core().read_model(graph, numbers)
    parameters = model.get_parameters()
    weights = [tensors[at].detach().contiguous() for at in constants]
    for at, weight in zip(constants, weights, strict=True):
        parameters[at].output(0).replace(library().op.Constant(_shared(weight), shared_memory=True).output(0))
        model.remove_parameter(parameters[at])
    model.validate_nodes_and_infer_types()
    return _start(model, weights)


def _shared(tensor: Tensor) -> Any:
    """An OpenVINO tensor on the same memory. It goes by way of bytes, since numpy has no bfloat16."""
    openvino = library()
    flat = tensor.detach().contiguous().as_strided([tensor.numel()], [1])  # An expanded timestep has a stride of 0.
    memory = flat.view(torch.uint8).numpy()
    return openvino.Tensor(memory, openvino.Shape(tensor.shape), getattr(openvino.Type, _TYPES[tensor.dtype]))


def _start(model: Any, borrowed: Any = None) -> Function:
    settings = {
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "PERFORMANCE_HINT": "LATENCY",
        "EXECUTION_MODE_HINT": "ACCURACY",  # Otherwise a CPU that has bfloat16 computes a float32 model in it.
        "ENABLE_CPU_PINNING": False,  # which would pin the calling thread, and torch's work with it
    }
    request, lock = _core().compile_model(model, "CPU", settings).create_infer_request(), threading.Lock()
    dtypes = {getattr(library().Type, name): dtype for dtype, name in _TYPES.items()}
    kinds = [dtypes[port.get_element_type()] for port in model.outputs]

    def run(tensors: list[Tensor], _kept_alive: Any = borrowed) -> list[Tensor]:
        with lock:
            request.infer([_shared(tensor) for tensor in tensors], share_outputs=True)
            results = zip(request.output_tensors, kinds, strict=True)
            # Copied, since the next call writes over them.
            return [torch.from_numpy(result.data.copy()).view(kind) for result, kind in results]

    return run
