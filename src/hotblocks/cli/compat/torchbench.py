"""torchbench's command line and its two CSV files, as `bench` takes and writes them."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from hotblocks.bench.result_files import earlier_lines, write_lines
from hotblocks.cli.compat import Settings, hidden, translate
from hotblocks.errors import HotblocksError, is_out_of_memory
from hotblocks.files import atomic_path, check_writable

if TYPE_CHECKING:
    from hotblocks.bench.results import Results, Row

HELP = """\b
torchbench's flags work too:
  --performance | --accuracy   --only NAME   --inference   --print-memory
  --float32 | --float16 | --bfloat16   --inductor   --disable-cudagraphs
  --batch_size N   -n, --repeat N   -d DEVICE   --warm-start-latency
"""
FLAGS = {
    "performance": hidden(bool, "--performance"),
    "accuracy": hidden(bool, "--accuracy"),
    "inference": hidden(bool, "--inference"),
    "only": hidden(str, "--only"),
    **{dtype: hidden(bool, f"--{dtype}") for dtype in ("float32", "float16", "bfloat16")},
    "inductor": hidden(bool, "--inductor"),
    "batch_size": hidden(int, "--batch_size", "--batch-size", min=1, max=4096),
    "devices": hidden(str, "--devices", "-d"),
    "repeat": hidden(int, "--repeat", "-n", min=1, max=10_000),
    "disable_cudagraphs": hidden(bool, "--disable-cudagraphs"),
    "warm_start_latency": hidden(bool, "--warm-start-latency", "--warm_start_latency"),
    "print_memory": hidden(bool, "--print-memory"),
}
REFUSED = {
    "filter|k|exclude(-exact)?|x|total-partitions|partition-id|no-skip|fast|f|batch-size-file|part|progress": (
        "a run measures one model. Name it with --only"
    ),
    "fsdp|distributed-master-port": "the nearest is --ddp --multiprocess, whose ranks need no port",
    "no-optimize-ddp": "hotblocks never uses that splitter. For torch.compile without it, use --peers compile-unsplit",
    "device-index": "use --device cuda:N, or CUDA_VISIBLE_DEVICES",
    "threads|t": "set OMP_NUM_THREADS",
    "amp-dtype": "--amp is float16 on CUDA and bfloat16 on a CPU. For weights in bfloat16, use --bfloat16",
    "dynamic-.*|propagate-real-tensors|specialize-int": "use --shapes dynamic or --shapes static",
    "inductor-compile-mode|inductor-config|inductor-settings|disable-.*|cpp-wrapper|compiled-autograd": "use --mode",
    "freezing|channels-last": "each peer has its best layout already. For freezing, use --peers compile-frozen",
    "export|export-.*|(dynamo|torchscript)-onnx.*|xla|.*nvfuser|nnc|speedup-.*|nothing|optimus|quantization": (
        "choose an engine with --backend, or with --peers"
    ),
    "nopython|suppress-errors": "the hotblocks row is strict unless you give --no-strict",
    "output-directory|baseline|tag|dump-raw-metrics": "use --output. A .json file has every round's time",
    "iterations-per-run": "a short step is repeated by itself. For more turns, use --repeat",
    "tolerance|cosine|skip-(accuracy|fp64)-check|collect-outputs|use-eval-mode|randomize-input": (
        "every run compares outputs by one rule, on seeded inputs. Use --accuracy"
    ),
    "coverage|overhead|stats|timing|explain|print-.*|log-.*|.*profiler.*|snapshot-memory|minify|generate-aot-.*": (
        "to see what is compiled, use `hotblocks inspect`"
    ),
    "enable-activation-checkpointing|find-batch-sizes|per-process-memory-fraction": (
        "to fit a run, use a smaller --batch_size, --layers or --model-width"
    ),
    "timeout|verbose|v|quiet|q|ci|dashboard|no-translation-validation": "it has no counterpart. Leave it out",
}
_PERFORMANCE = (
    *("dev", "name", "batch_size", "speedup", "abs_latency", "compilation_latency", "compression_ratio"),
    *("eager_peak_mem", "dynamo_peak_mem", "calls_captured", "unique_graphs", "graph_breaks"),
)
_ACCURACY = ("dev", "name", "batch_size", "accuracy")
_OPPOSITES = (("performance", "accuracy"), ("training", "inference"), ("cold_start_latency", "warm_start_latency"))


def translate_flags(settings: Settings) -> None:
    """Set our own flags from torchbench's."""
    for pair in _OPPOSITES:
        if all(name in settings for name in pair):
            raise HotblocksError("--{} contradicts --{}. Leave one out.".format(*pair).replace("_", "-"))
    for name, ours in {"only": "model", "batch_size": "batch", "devices": "device", "repeat": "rounds"}.items():
        if name in settings:
            translate(settings, f"--{name}", ours, settings[name])
    switches = {
        **{name: ("dtype", name) for name in ("float32", "float16", "bfloat16")},
        "inductor": ("backend", "inductor"),
        "disable_cudagraphs": ("cuda_graphs", False),
    }
    for name, (ours, value) in switches.items():
        if name in settings:
            translate(settings, f"--{name.replace('_', '-')}", ours, value)
    if is_asked_for(settings):
        settings.setdefault("dtype", "float32")
        settings["peers"] = ",".join(filter(None, (settings.get("peers"), "hotblocks")))
        if "warm_start_latency" not in settings:
            settings["cold_start_latency"] = True
        if "accuracy" in settings:
            settings.setdefault("rounds", 1)


def is_asked_for(settings: Settings) -> bool:
    return "performance" in settings or "accuracy" in settings


def check_csv(path: Path, settings: Settings) -> None:
    if path.suffix.lower() != ".csv":
        raise HotblocksError(f"Cannot tell a format from the name {path}. End --output in .csv or .json.")
    check_writable(path, overwrite="overwrite" in settings or earlier_lines(path, _header(settings)) is not None)


def write_csv(results: Results[Row], path: Path, settings: Settings) -> None:
    """Write the result's line, adding to a file of the same kind as torchbench does."""
    header = _header(settings)
    figures = [_accuracy(results)] if "accuracy" in settings else _performance(results)
    line = [results.settings["device"].partition(":")[0], settings["model"], results.settings["batch"], *figures]
    if "overwrite" in settings or earlier_lines(path, header) is None:
        write_lines([header, line], path, overwrite="overwrite" in settings)
        return
    with atomic_path(path, overwrite=True) as scratch:  # What is there stays byte for byte: it may have more columns.
        write_lines([line], scratch, overwrite=False)
        scratch.write_bytes(path.read_bytes().rstrip(b"\r\n") + b"\r\n" + scratch.read_bytes())


def closing_lines(results: Results[Row], settings: Settings) -> list[str]:
    """What torchbench prints last. Scripts read the final word."""
    lines = []
    if "print_memory" in settings:
        eager = results.rows[0].peak_memory_bytes
        for row in results.rows[1:]:
            if eager and (own := row.peak_memory_bytes):
                lines.append(
                    f"memory: eager: {eager / 1e9:.2f} GB, {row.peer}: {own / 1e9:.2f} GB, ratio: {eager / own:.2f}"
                )
    if is_asked_for(settings):
        verdict, speedup = _accuracy(results), _rows(results)[1].speedup_over_eager
        word = f"{speedup:.3f}x" if "performance" in settings and verdict == "pass" else verdict
        kind = "train" if "training" in settings else "eval"
        lines.append(f"{results.settings['device'].partition(':')[0]} {kind} {settings['model']} {word}")
    return lines


def _header(settings: Settings) -> tuple[str, ...]:
    return _ACCURACY if "accuracy" in settings else _PERFORMANCE


def _rows(results: Results[Row]) -> tuple[Row, Row]:
    rows = {row.peer: row for row in results.rows}
    return rows["eager"], rows["hotblocks"]


def _accuracy(results: Results[Row]) -> str:
    eager, ours = _rows(results)
    for row in (eager, ours):
        if row.status != "ok":
            return "OOM" if is_out_of_memory(RuntimeError(row.note)) else "fail_to_run"
    if not eager.matches_eager:
        return "eager_two_runs_differ"
    return "pass" if ours.matches_eager else "fail_accuracy"


def _performance(results: Results[Row]) -> list[Any]:
    eager, ours = _rows(results)
    if not (eager.step_seconds and ours.step_seconds):
        return [0] * (len(_PERFORMANCE) - 3)  # torchbench's own line for a model that did not run
    start = ours.cold_start_seconds if ours.warm_start_seconds is None else ours.warm_start_seconds
    theirs, own = eager.peak_memory_bytes or 0, ours.peak_memory_bytes or 0
    figures = (eager.step_seconds / ours.step_seconds, ours.step_seconds * 1000, start, own and theirs / own)
    graphs = (ours.cold_compiles or 0) + (ours.cold_cache_hits or 0)
    decimals = [f"{figure:.6f}" for figure in (*figures, theirs / 1e9, own / 1e9)]
    return [*decimals, ours.compiled_blocks, graphs, ours.eager_blocks]
