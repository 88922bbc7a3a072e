"""`hotblocks generate`. Each input is checked as early as it can be: before importing, loading or denoising."""

from __future__ import annotations

import json
import math
import secrets
import time
from dataclasses import replace
from importlib.metadata import version
from typing import TYPE_CHECKING, Annotated, Any

import typer

import hotblocks
from hotblocks.cli.option_flags import with_option_flags
from hotblocks.options import Options

if TYPE_CHECKING:
    from hotblocks.cli.call import Call
    from hotblocks.cli.outputs import Destination
    from hotblocks.cli.progress import Display
    from hotblocks.loading import Checkpoint

DEFAULT_FPS = 16.0
LONGEST_PROMPT = 20_000


def _finite(value: float | None) -> float | None:
    if value is not None and not math.isfinite(value):
        raise typer.BadParameter(f"{value} is not a number")
    return value


def _text(value: str | None) -> str | None:
    if value is not None and len(value) > LONGEST_PROMPT:
        raise typer.BadParameter(f"it is longer than {LONGEST_PROMPT} characters")
    if value is not None and value.encode(errors="replace").decode() != value:
        raise typer.BadParameter("it is not valid UTF-8")
    return value


def _number(least: float, most: float, description: str) -> Any:
    return typer.Option(min=least, max=most, callback=_finite, help=description)


@with_option_flags
def generate(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A hub id, or a pipeline's folder.")],
    prompt: Annotated[str | None, typer.Option(callback=_text, help="What to draw.")] = None,
    negative_prompt: Annotated[str | None, typer.Option(callback=_text, help="What to steer away from.")] = None,
    image: Annotated[list[str] | None, typer.Option(metavar="FILE", help="An input image. Repeatable.")] = None,
    steps: Annotated[int | None, _number(1, 10_000, "Denoising steps.")] = None,
    height: Annotated[int | None, _number(1, 16_384, "In pixels.")] = None,
    width: Annotated[int | None, _number(1, 16_384, "In pixels.")] = None,
    frames: Annotated[int | None, _number(1, 10_000, "A video's length.")] = None,
    fps: Annotated[float | None, _number(1, 240, f"A video's frames a second. Default: {DEFAULT_FPS:g}.")] = None,
    guidance_scale: Annotated[float | None, _number(0, 1000, "How closely to follow the prompt.")] = None,
    true_cfg_scale: Annotated[float | None, _number(0, 1000, "Guidance by the negative prompt (Flux, Qwen).")] = None,
    batch: Annotated[int | None, _number(1, 4096, "How many to make at once. Default: 1.")] = None,
    seed: Annotated[int | None, _number(0, 2**64 - 1, "Default: a random one, which is recorded.")] = None,
    scheduler: Annotated[str | None, typer.Option(help="Such as ddim, euler or dpm++. Default: the model's.")] = None,
    revision: Annotated[str | None, typer.Option(help="A hub model's branch, tag or commit.")] = None,
    output: Annotated[str, typer.Option("--output", "-o", help="A folder, or a .png or .mp4 name.")] = "outputs/",
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace files that exist.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the outcome as one JSON object.")] = False,
    **options: Any,
) -> None:
    """Make images or video with a diffusers pipeline, compiled.

    A flag that is left out takes the pipeline's own default.
    """
    from hotblocks.cli.images import read_image
    from hotblocks.cli.outputs import Destination
    from hotblocks.cli.progress import Display

    options = {name: value for name, value in options.items() if value is not None}
    Options.from_keywords(options)
    destination = Destination.checked(output, batch or 1, overwrite=overwrite)
    display = Display()
    with display.catching_warnings():
        flags = {
            "prompt": prompt,
            "negative_prompt": negative_prompt,
            "image": [read_image(path) for path in image] if image else None,
            "steps": steps,
            "height": height,
            "width": width,
            "frames": frames,
            "fps": fps,
            "guidance_scale": guidance_scale,
            "true_cfg_scale": true_cfg_scale,
            "batch": batch,
            "seed": seed,
        }
        outcome = _run(model, revision, scheduler, flags, image or [], options, destination, display)
    if as_json:
        print(json.dumps({**outcome, "report": outcome["report"].to_dict()}))
    else:
        print(*outcome["files"], sep="\n")
        print(f"Generated in {outcome['seconds']['generate']:.1f} s with seed {outcome['settings']['seed']}.")
        report = outcome["report"]
        print(replace(report, notes=[note for note in report.notes if not display.has_said(note)]))


def _run(
    model: str,
    revision: str | None,
    scheduler: str | None,
    flags: dict[str, Any],
    image_names: list[str],
    options: dict[str, Any],
    destination: Destination,
    display: Display,
) -> dict[str, Any]:
    from hotblocks.cli.call import Call
    from hotblocks.cli.schedulers import set_scheduler
    from hotblocks.loading import open_checkpoint
    from hotblocks.placement import choose_device, choose_dtype

    started = time.perf_counter()
    with display.catching_logs():
        # A mistake in either should not wait for a download.
        choose_dtype(options.get("dtype", "auto"), choose_device(options.get("device", "auto")), has_vae=True)
        checkpoint = open_checkpoint(model, revision)
        call = Call(checkpoint.pipeline_class, flags)
        destination.check_kind(video=call.makes_video)
        with display.loading(checkpoint.name):
            pipe = hotblocks.load(checkpoint.folder, **options)
        if scheduler is not None:
            set_scheduler(pipe, scheduler)
        call.check_against(pipe)
        for note in hotblocks.report(pipe).notes:
            display.say(note)
        for notice in call.idle_flags(pipe):
            display.warn(notice)

        loaded = time.perf_counter()
        seed = call.given.get("seed", secrets.randbelow(2**32))
        with display.denoising(pipe):
            results = call.run(pipe, seed)
        generated = time.perf_counter()

    report = hotblocks.report(pipe)
    settings = _settings(checkpoint, pipe, call, results.shape)
    settings |= {"image": image_names, "seed": seed, "device": report.device, "dtype": report.dtype, "options": options}
    for name in ("height", "width", "frames", "batch"):
        if call.given.get(name) not in (None, settings[name]):
            display.warn(f"{call.name} changed --{name} {call.given[name]} to {settings[name]}.")
    return {
        "format_version": 1,
        "files": [str(path) for path in destination.write(results, settings)],
        "settings": settings,
        "seconds": {"load": loaded - started, "generate": generated - loaded},
        "report": report,
    }


def _settings(checkpoint: Checkpoint, pipe: Any, call: Call, shape: tuple[int, ...]) -> dict[str, Any]:
    """What it takes to make the same picture again, with the pipeline's defaults written out."""
    scheduler = getattr(pipe, "scheduler", None)
    return {
        "format_version": 1,
        "model": checkpoint.name,
        "revision": checkpoint.commit,
        "pipeline": call.name,
        "scheduler": None if scheduler is None else type(scheduler).__name__,
        **{
            name: call.value(name)
            for name in ("prompt", "negative_prompt", "steps", "guidance_scale", "true_cfg_scale")
        },
        "batch": shape[0],
        "height": shape[-3],
        "width": shape[-2],
        "frames": shape[1] if call.makes_video else None,
        "fps": call.given.get("fps", DEFAULT_FPS) if call.makes_video else None,
        "versions": {package: version(package) for package in ("hotblocks", "diffusers", "torch")},
    }
