"""ONNX Runtime, on a graph from torch's ONNX exporter."""

from __future__ import annotations

import contextlib
import functools
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram

from hotblocks._torch import Function
from hotblocks.compiler.backends.engines import Interface, Weightless, missing_extra, program_of
from hotblocks.errors import CannotCompileError, first_line

MODEL = "model.onnx"
_PROVIDERS = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider"}


@functools.cache
def library() -> Any:
    """onnxruntime, with its telemetry off. It reads the switch once, as it starts."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime as runtime

    # Sessions that ask for it share one arena. Sixty blocks would otherwise each keep their activations' memory.
    arena = runtime.OrtMemoryInfo("Cpu", runtime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, runtime.OrtMemType.DEFAULT)
    with contextlib.suppress(RuntimeError):  # The program has registered its own.
        runtime.create_and_register_allocator(arena, None)
    return runtime


def why_unusable(device: torch.device) -> str | None:
    if reason := missing_extra("onnx", "onnx", "onnxscript", "onnxruntime"):
        return reason
    if _PROVIDERS.get(device.type) not in library().get_available_providers():
        fix = "Install onnxruntime-gpu in its place, or use" if device.type == "cuda" else "Use"
        return f'this onnxruntime cannot run on {device.type}. {fix} device="cpu"'
    return None


def build(graph: fx.GraphModule, folder: Path, mode: str) -> None:
    import onnx_ir

    onnx_ir.save(_convert(program_of(graph)), folder / MODEL)


def load(folder: Path) -> Weightless:
    return Weightless(functools.partial(_bind, (folder / MODEL).read_bytes()))


def write(program: ExportedProgram, interface: Interface, folder: Path) -> None:
    import onnx_ir

    model = _convert(program, input_names=list(interface.inputs), output_names=interface.outputs)
    labels = {
        str(value.shape[at]): axis.label
        for value, axes in zip(model.graph.inputs, interface.inputs.values(), strict=True)
        for at, axis in axes.items()
    }
    for value in (*model.graph.inputs, *(output for node in model.graph for output in node.outputs)):
        if value.shape is not None:
            value.shape = onnx_ir.Shape([_relabelled(size, labels) for size in value.shape])
    onnx_ir.save(model, folder / MODEL, external_data=f"{MODEL}.data")


def read(folder: Path, device: torch.device) -> Function:
    return _start(str(folder / MODEL), library().SessionOptions(), device)


def _convert(program: ExportedProgram, **names: Any) -> Any:
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass

    try:
        converted = torch.onnx.export(program, dynamo=True, verbose=False, **names)
    except torch.onnx.OnnxExporterError as error:
        cause: BaseException = error
        while cause.__cause__ is not None:  # The outer ones only name the step.
            cause = cause.__cause__
        raise CannotCompileError(f"it cannot be converted to ONNX ({first_line(cause)})") from error
    assert converted is not None
    return ClearMetadataAndDocStringPass()(converted.model).model  # They hold tracebacks, with this machine's paths.


def _relabelled(size: Any, labels: dict[str, str]) -> Any:
    if isinstance(size, int) or size.value is None:
        return size
    return labels.get(size.value) or re.sub(r"\bs\d+\b", lambda symbol: labels.get(symbol[0], symbol[0]), size.value)


def _bind(stored: bytes, tensors: list[Tensor], constants: Sequence[int]) -> Function:
    """An engine with these tensors as constants. They are passed in memory, as a serialised model ends at 2 GB."""
    import onnx

    runtime, model = library(), onnx.load_model_from_string(stored)
    inputs, values = list(model.graph.input), {}
    used = {name for node in model.graph.node for name in node.input}
    for at in constants:
        name, weight = inputs[at].name, tensors[at].detach().cpu().contiguous()
        if name in used:
            kind = inputs[at].type.tensor_type.elem_type
            slot = model.graph.initializer.add(name=name, data_type=kind, dims=weight.shape, data_location="EXTERNAL")
            slot.external_data.add(key="location", value="memory")
            array = weight.view(torch.int16 if weight.dtype == torch.bfloat16 else weight.dtype).numpy()
            values[name] = runtime.OrtValue.ortvalue_from_numpy_with_onnx_type(array, kind)
    for at in sorted(constants, reverse=True):
        del model.graph.input[at]
    options = runtime.SessionOptions()
    options.add_external_initializers(list(values), list(values.values()))
    return _start(model.SerializeToString(), options, tensors[0].device, values)


def _start(model: str | bytes, options: Any, device: torch.device, borrowed: Any = None) -> Function:
    from onnx_ir.tensor_adapters import from_torch_dtype

    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 4  # Its errors are raised as well.
    options.add_session_config_entry("session.use_env_allocators", "1")
    options.add_session_config_entry("session.force_spinning_stop", "1")  # torch needs the cores between calls
    provider, index = _PROVIDERS[device.type], device.index or 0
    settings = {"device_id": index} if device.type == "cuda" else {}
    try:
        session = library().InferenceSession(model, options, [(provider, settings)], enable_fallback=False)
    except Exception as error:  # Its errors share no class.
        if not re.search("NOT_IMPLEMENTED|bfloat16", str(error)):
            raise
        raise CannotCompileError(f'ONNX Runtime lacks a kernel ({first_line(error)}). Try dtype="fp32"') from error
    if provider not in session.get_providers():
        raise RuntimeError(f"onnxruntime could not start its {provider}")
    inputs, outputs = ([value.name for value in values] for values in (session.get_inputs(), session.get_outputs()))

    def run(tensors: list[Tensor], _kept_alive: Any = borrowed) -> list[Tensor]:
        binding, tensors = session.io_binding(), [tensor.contiguous() for tensor in tensors]
        for name, tensor in zip(inputs, tensors, strict=True):
            kind = int(from_torch_dtype(tensor.dtype))
            binding.bind_input(name, tensor.device.type, index, kind, tensor.shape, tensor.data_ptr())
        for name in outputs:
            binding.bind_output(name, device.type, index)
        if device.type == "cuda":
            torch.cuda.current_stream(device).synchronize()  # It computes on a stream of its own.
        session.run_with_iobinding(binding)
        return [torch.from_dlpack(value) for value in binding.get_outputs()]

    return run
