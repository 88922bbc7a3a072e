"""`hotblocks bench`."""

from __future__ import annotations

import time
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from hotblocks.bench.case import Case
from hotblocks.bench.result_files import check_destination, write_results
from hotblocks.cli.option_flags import with_option_flags
from hotblocks.errors import HotblocksError
from hotblocks.options import Options

A_PEER_FAILED = 1
_MODEL_HELP = "A hub id, a pipeline's folder, or a workload with random weights: sd_unet, flux, qwen_image, wan."
_PEERS_HELP = (
    "A comma list of compile, compile-frozen, compile-reduce-overhead, compile-max-autotune, repeated-blocks and "
    "hotblocks, the last also with -static, -dynamic or -lora. Eager always runs. Default: those that suit the device. "
    "With --memory: resident, streamed, diffusers, accelerate and cache-dit, the last three also with -compiled. "
    "Default: all."
)
_ROUNDS_HELP = "How many times each peer's step is timed. Default: 10, or 3 with --memory."
MEMORY_EXAMPLE = "hotblocks bench qwen_image --layers 12 --dtype bf16 --memory 2GiB"


class BenchCommand(TyperCommand):
    """Answers a bare `bench --memory`, which fails in the parser, with a command that works."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        bare = args[-1:] == ["--memory"] or (len(args) == 2 and args[0] == "--memory")
        if bare and not set(args) & set(ctx.help_option_names):
            raise HotblocksError(f"bench --memory needs a model and a size. Try: {MEMORY_EXAMPLE}")
        return super().parse_args(ctx, args)


def _count(most: int, description: str) -> Any:
    return typer.Option(min=1, max=most, help=description)


@with_option_flags
def bench(
    model: Annotated[str, typer.Argument(metavar="MODEL", help=_MODEL_HELP)],
    peers: Annotated[str | None, typer.Option(help=_PEERS_HELP)] = None,
    rounds: Annotated[int | None, _count(10_000, _ROUNDS_HELP)] = None,
    batch: Annotated[int, _count(4096, "Images a step.")] = 1,
    height: Annotated[int | None, _count(16_384, "The image's, in pixels. A workload's default: 512.")] = None,
    width: Annotated[int | None, _count(16_384, "The image's, in pixels. A workload's default: 512.")] = None,
    frames: Annotated[int | None, _count(1000, "A video's length. wan's default: 5.")] = None,
    layers: Annotated[int | None, _count(1000, "Shorten a workload to this many layers.")] = None,
    model_width: Annotated[int | None, _count(16_384, "Narrow a workload to this hidden size.")] = None,
    text_tokens: Annotated[int | None, _count(2048, "The length of a workload's prompt.")] = None,
    prompt: Annotated[str | None, typer.Option(help="For a checkpoint's pipeline.")] = None,
    revision: Annotated[str | None, typer.Option(help="A hub model's branch, tag or commit.")] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Also write a .csv or .json file.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the file if it exists.")] = False,
    **options: Any,
) -> None:
    """Compare one denoising step under eager, torch.compile and hotblocks.

    --device and --dtype (default: fp32 on a CPU, bf16 on a GPU) hold for every row. The options after them are for
    the hotblocks row alone, which is strict by default.

    With --memory, compare ways of running in that budget instead: hotblocks, and the offloading of diffusers,
    accelerate and cache-dit. For example:

    \b
    hotblocks bench qwen_image --layers 12 --dtype bf16 --memory 2GiB
    """
    began = time.monotonic()
    options = {name: value for name, value in options.items() if value is not None}
    Options.from_keywords(options)
    memory = options.pop("memory", None)
    if memory is not None and memory.strip().lower() == "auto":
        raise HotblocksError(f"Every row needs the same budget, so --memory cannot be auto. Try: {MEMORY_EXAMPLE}")
    if output is not None:
        check_destination(output, overwrite=overwrite)
    case = Case(
        model,
        revision=revision,
        device=options.pop("device", "auto"),
        dtype=options.pop("dtype", "auto"),
        layers=layers,
        model_width=model_width,
        batch=batch,
        height=height,
        width=width,
        frames=frames,
        text_tokens=text_tokens,
        prompt=prompt,
        options=options,
    )

    from hotblocks.bench.budget.measure import measure_in_budget
    from hotblocks.bench.budget.table import render_budget
    from hotblocks.bench.measure import measure
    from hotblocks.bench.results import Results
    from hotblocks.bench.table import render
    from hotblocks.cli.progress import Display

    display = Display()

    def say(news: str) -> None:
        display.say(f"[{time.monotonic() - began:4.0f} s] {news}")

    results: Results[Any]
    with display.catching_warnings(), display.catching_logs():
        if memory is None:
            results = measure(case, peers, rounds or 10, say)
            table = render(results)
        else:
            results = measure_in_budget(case, memory, peers, rounds or 3, say)
            table = render_budget(results)
    print(table)
    if output is not None:
        write_results(results, output, overwrite=overwrite)
    if not results.sound:
        raise typer.Exit(A_PEER_FAILED)
