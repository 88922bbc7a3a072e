"""The command line and CSV file of Torch-TensorRT's `perf_run.py`, as `bench` takes and writes them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from statistics import fmean, median, pstdev
from typing import TYPE_CHECKING, Any

from hotblocks.bench.case import Case
from hotblocks.bench.result_files import FORMAT_VERSION, earlier_lines, write_lines
from hotblocks.cli.compat import Settings, hidden, translate
from hotblocks.cli.compat.input_shapes import DTYPES
from hotblocks.errors import HotblocksError
from hotblocks.files import check_writable
from hotblocks.generation.request import flag
from hotblocks.options import DTYPE_NAMES

if TYPE_CHECKING:
    from hotblocks.bench.results import Results, Row

HELP = """\b
So do those of Torch-TensorRT's perf_run.py:
  --model_torch NAME   --precision A,B   --iterations N   --report FILE
  --backends all|torch,inductor,aoti,onnx,openvino,dynamo,torch_compile
  --truncate   --min_block_size N   --optimization_level N   --enable_cuda_graph
"""
FLAGS = {
    **{name: hidden(str, f"--{name}") for name in ("model_torch", "precision", "backends")},
    "report": hidden(Path, "--report"),
    "iterations": hidden(int, "--iterations", min=1, max=10_000),
    "min_block_size": hidden(int, "--min_block_size", min=1, max=100_000),
    "optimization_level": hidden(int, "--optimization_level", min=0, max=5),
    **{name: hidden(bool, f"--{name}") for name in ("truncate", "enable_cuda_graph")},
}
REFUSED = {
    "model|onnx|is-trt-engine": "files of TorchScript, ONNX or TensorRT are not measured. Use --model_torch",
    "is-text-llm|osl|output-sequence-length": "only diffusion models are measured. Leave it out",
    "calibration-cache": "nothing is quantised. Use --precision fp16",
    "use-python-runtime": "Torch-TensorRT now chooses its runtime itself. Leave it out",
    "(immutable|strip-engine|refit-identical-engine)-weights|(cache-built|reuse-cached)-engines|save-.*-engine": (
        "engines are built afresh and not kept. To keep one, use `hotblocks export --backend tensorrt`"
    ),
}
_PEERS = {
    "torch": "eager",
    **{name: f"hotblocks-{name}" for name in ("inductor", "aoti", "onnx", "openvino")},
    "dynamo": "hotblocks-tensorrt",
    "torch_compile": "compile-tensorrt",
}
_TENSORRT = ("dynamo", "torch_compile")
_ALL = {"cpu": ("torch", "inductor", "aoti", "onnx", "openvino"), "gpu": ("torch", "inductor", *_TENSORRT)}
_REFUSED_BACKENDS = {
    "onnx_trt": "the nearest are dynamo, which is TensorRT, and onnx, which is ONNX Runtime",
    "ts_trt": "there is no TorchScript here. Use dynamo",
}
_PRECISIONS = ("fp32", "fp16", "half", "bf16")
_INSTEAD = {
    **dict.fromkeys(("peers", "backend"), "Use --backends"),
    "output": "Use --report",
    **dict.fromkeys(("memory", "training", "amp", "ddp", "multiprocess", "performance", "accuracy"), "Leave it out"),
    **dict.fromkeys(("warm_start_latency", "print_memory", "profile", "keep_caches"), "Leave it out"),
}
_THEIR_COLUMNS = (
    *("", "model_name", "Backend", "Precision", "Batch size", "Median(FPS)", "Mean(FPS)", "Median-Latency(ms)"),
    *("Mean-Latency(ms)", "Latency-StdDev(ms)", "Compile Time(s)"),
)
_ROW_COLUMNS = ("status", "note", "relative_rmse", "matches_eager", "peak_memory_bytes")
_HEADER = (*_THEIR_COLUMNS, *_ROW_COLUMNS, "requested_precision", "device", "weights", "format_version")


def is_asked_for(settings: Settings) -> bool:
    return not FLAGS.keys().isdisjoint(settings)


def translate_flags(settings: Settings) -> None:
    """Set our own flags from perf_run's."""
    if not is_asked_for(settings):
        return
    theirs = next(name for name in FLAGS if name in settings)
    for name in filter(settings.__contains__, _INSTEAD):
        raise HotblocksError(f"{flag(name)} does not go with perf_run's --{theirs}. {_INSTEAD[name]}.")
    for name in (name for name in ("compile", "strict") if settings.get(name) is False):
        raise HotblocksError(f"With --no-{name}, eager's time could stand under a back end's name. Leave it out.")
    for name, ours in {"model_torch": "model", "iterations": "rounds", "enable_cuda_graph": "cuda_graphs"}.items():
        if name in settings:
            translate(settings, f"--{name}", ours, settings[name])
    if "precision" in settings and "dtype" in settings:
        raise HotblocksError("--precision and a dtype say the same thing. Leave one out.")
    if settings.get("device", "").strip().isdecimal():
        settings["device"] = f"cuda:{settings['device'].strip()}"
    settings["backends"] = _names(settings.get("backends", "all"), "--backends", ("all", *_PEERS))
    settings["precision"] = _names(settings.get("precision", "fp32"), "--precision", _PRECISIONS)
    if "report" in settings:
        _check_report(settings["report"], settings)


def run(case: Case, settings: Settings, say: Callable[[str], None]) -> list[tuple[str, Results[Row]]]:
    """Each precision that was asked for, with its results. `all` is spelled out in the settings."""
    from hotblocks.bench.measure import measure
    from hotblocks.setup.placement import choose_device

    device, asked = choose_device(case.device), settings["backends"]
    everything = _ALL["cpu" if device.type == "cpu" else "gpu"]
    backends = list(dict.fromkeys(each for name in asked for each in (everything if name == "all" else [name])))
    _check_backends(backends, device.type, settings, say)
    tensorrt = {name: settings.get(name, usual) for name, usual in (("min_block_size", 1), ("optimization_level", 3))}
    case = replace(case, device=str(device), tensorrt={**tensorrt, "truncate_double": "truncate" in settings})
    peers = ",".join(_PEERS[name] for name in backends)
    outcomes: list[tuple[str, Results[Row]]] = []
    measured: dict[str, Results[Row]] = {}
    for precision in [settings["dtype"]] if "dtype" in settings else settings["precision"]:
        own = case if "dtype" in settings else _at_precision(case, precision, say)
        if own.dtype not in measured:
            try:
                measured[own.dtype] = measure(
                    own, peers, settings.get("rounds", 20), say, warm_start=False, in_batches=True
                )
            except HotblocksError as error:
                if not outcomes:
                    raise
                measured[own.dtype] = _as_failed(outcomes[0][1], own.dtype, str(error))
        outcomes.append((precision, measured[own.dtype]))
    settings["backends"] = backends
    return outcomes


def write_report(outcomes: list[tuple[str, Results[Row]]], settings: Settings) -> None:
    """Write the CSV file, replacing an earlier report as perf_run does."""
    lines: list[list[Any]] = []
    for requested, results in outcomes:
        rows, ran = {row.peer: row for row in results.rows}, results.settings
        precision = next(short for short, name in DTYPE_NAMES.items() if name == ran["dtype"])
        for backend in settings["backends"]:
            row = rows[_PEERS[backend]]
            start = None if backend == "torch" else row.cold_start_seconds
            theirs = [settings["model"], backend, precision, ran["batch"], *_timings(row, ran["batch"]), start]
            ours = [*(getattr(row, name) for name in _ROW_COLUMNS), requested, ran["device"], ran["weights"]]
            lines.append([len(lines), *theirs, *ours, FORMAT_VERSION])
    write_lines([_HEADER, *lines], settings["report"], overwrite=_may_replace(settings["report"], settings))


def _as_failed(earlier: Results[Row], dtype: str, reason: str) -> Results[Row]:
    """Failed rows for a precision that is refused, so that those already measured are still reported."""
    from hotblocks.bench.results import Row

    rows = [Row(row.peer, "failed", reason) for row in earlier.rows]
    return replace(earlier, settings={**earlier.settings, "dtype": dtype}, rows=rows)


def _timings(row: Row, batch: int) -> list[Any]:
    if not (seconds := row.round_seconds):
        return [None] * 5
    speeds = [batch / each for each in seconds]
    return [median(speeds), fmean(speeds), *(1000 * figure(seconds) for figure in (median, fmean, pstdev))]


def _names(text: str, spelling: str, known: tuple[str, ...]) -> list[str]:
    names = list(dict.fromkeys(name.strip().lower() for name in text.split(",")))
    for name in names:
        if name in _REFUSED_BACKENDS and spelling == "--backends":
            raise HotblocksError(f"perf_run's back end {name} is not supported: {_REFUSED_BACKENDS[name]}.")
        if name not in known:
            raise HotblocksError(f"{spelling} cannot have {name[:40]!r}. Give a comma list of {', '.join(known)}.")
    return names


def _may_replace(path: Path, settings: Settings) -> bool:
    return "overwrite" in settings or earlier_lines(path, _THEIR_COLUMNS) is not None


def _check_report(path: Path, settings: Settings) -> None:
    try:
        check_writable(path, overwrite=_may_replace(path, settings))
    except HotblocksError as error:
        raise HotblocksError(str(error).replace("another --output", "another --report")) from None


def _check_backends(backends: list[str], device_type: str, settings: Settings, say: Callable[[str], None]) -> None:
    on_tensorrt = [name for name in backends if name in _TENSORRT]
    if on_tensorrt == backends and device_type != "cuda":
        raise HotblocksError(
            f"--backends {backends[0]} is TensorRT, which needs an NVIDIA GPU, and the device is {device_type}. "
            "Without one, use --backends torch,inductor,onnx,openvino --device cpu."
        )
    for name in ("min_block_size", "optimization_level"):
        if name in settings and not on_tensorrt:
            raise HotblocksError(f"--{name} is TensorRT's. Leave it out, or add dynamo to --backends.")
    if "enable_cuda_graph" in settings and (device_type != "cuda" or not {"inductor", "dynamo"} & set(backends)):
        raise HotblocksError("--enable_cuda_graph is for inductor and dynamo, on an NVIDIA GPU. Leave it out.")
    if "enable_cuda_graph" in settings and "torch_compile" in backends:
        raise HotblocksError("--enable_cuda_graph is not supported for torch_compile. The nearest is dynamo.")
    if "truncate" in settings and not on_tensorrt:
        say("--truncate changes nothing here: only TensorRT lacks float64.")


def _at_precision(case: Case, precision: str, say: Callable[[str], None]) -> Case:
    """The case at a precision, or in float32 on a CPU that lacks it, where eager takes minutes for one step."""
    import torch

    from hotblocks import _torch

    dtype = DTYPES[precision]
    if case.device != "cpu" or dtype == "float32" or _torch.cpu_computes_in(getattr(torch, dtype)):
        return replace(case, dtype=dtype)
    say(
        f"This CPU has no {dtype} instructions, so every row runs in float32 and is reported as fp32. "
        f"To have torch emulate them, slowly, give --dtype {precision.replace('half', 'fp16')} for --precision."
    )
    inputs = tuple((shape, None if named == dtype else named) for shape, named in case.inputs)
    return replace(case, dtype="float32", inputs=inputs)
