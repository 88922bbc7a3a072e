"""The flags that say what to make and how, which `generate` and `tune` share."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

from hotblocks.bundles.folder import open_bundle
from hotblocks.cli import cache_dit_flags, cache_dit_lossy_flags
from hotblocks.cli.inputs import Inputs
from hotblocks.cli.job import DEFAULT_FPS, Job
from hotblocks.cli.layerwise import Offload
from hotblocks.cli.lora import allowing_partial, choose_lora, parse_lora
from hotblocks.cli.option_flags import with_flags, with_option_flags
from hotblocks.cli.presets import find_preset
from hotblocks.cli.prompts import LONGEST_PROMPT, Prompt, read_prompts
from hotblocks.errors import HotblocksError
from hotblocks.options import Options

if TYPE_CHECKING:
    from hotblocks.tuning.settings_file import SettingsFile


class JobCommand(TyperCommand):
    """Takes cache-dit's --quantize with no value, and gives advice for those of its flags that we lack."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **{**kwargs, "epilog": cache_dit_flags.HELP})

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        with_value = {word for each in self.params if not getattr(each, "is_flag", True) for word in each.opts}
        try:
            return super().parse_args(ctx, cache_dit_lossy_flags.respell_bare_quantize(args, with_value))
        except typer.TyperException as error:
            if refusal := cache_dit_flags.why_refused(getattr(error, "option_name", "")):
                raise HotblocksError(refusal) from None
            raise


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


def number(least: float, most: float, description: str, *spellings: str) -> Any:
    return typer.Option(*spellings, min=least, max=most, callback=_finite, help=description)


def read_job(flags: dict[str, Any], tuned: SettingsFile | None = None) -> tuple[Job, list[Prompt]]:
    """The job, and the lines of --prompts. `tuned` fills in for flags that were left out."""
    return job_flags(**flags, tuned=tuned)


@with_flags(cache_dit_flags.FLAGS)
@with_option_flags
def job_flags(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A hub id, a folder, a .safetensors file, or a preset from `list`.")
    ],
    prompt: Annotated[str | None, typer.Option(callback=_text, help="What to draw.")] = None,
    prompts: Annotated[
        str | None, typer.Option(metavar="FILE", help="A prompt on each line. A rerun skips those that are done.")
    ] = None,
    negative_prompt: Annotated[str | None, typer.Option(callback=_text, help="What to steer away from.")] = None,
    image: Annotated[
        list[str] | None, typer.Option("--image", "--image-path", metavar="FILE", help="An input image. Repeatable.")
    ] = None,
    mask: Annotated[
        str | None, typer.Option("--mask", "--mask-image-path", metavar="FILE", help="White where to repaint --image.")
    ] = None,
    strength: Annotated[float | None, typer.Option(help="How much of --image to change: above 0, up to 1.")] = None,
    controlnet: Annotated[
        list[str] | None,
        typer.Option("--controlnet", "--controlnet-path", metavar="MODEL", help="Hub id, folder or file. Repeatable."),
    ] = None,
    control_image: Annotated[list[str] | None, typer.Option(metavar="FILE", help="One for each ControlNet.")] = None,
    control_scale: Annotated[list[float] | None, typer.Option(help="A ControlNet's weight. One, or one each.")] = None,
    control_mode: Annotated[list[int] | None, typer.Option(min=0, help="A Union ControlNet's kind of image.")] = None,
    steps: Annotated[int | None, number(1, 10_000, "Denoising steps.", "--steps", "--num_inference_steps")] = None,
    height: Annotated[int | None, number(1, 16_384, "In pixels.")] = None,
    width: Annotated[int | None, number(1, 16_384, "In pixels.")] = None,
    frames: Annotated[int | None, number(1, 10_000, "A video's length.", "--frames", "--num-frames")] = None,
    fps: Annotated[
        float | None, number(1, 240, f"A video's frames a second. Default: {DEFAULT_FPS:g}.", "--fps", "--saved-fps")
    ] = None,
    guidance_scale: Annotated[float | None, number(0, 1000, "How closely to follow the prompt.")] = None,
    true_cfg_scale: Annotated[float | None, number(0, 1000, "Guidance by the negative prompt (Flux, Qwen).")] = None,
    batch: Annotated[int | None, number(1, 4096, "How many to make at once. Default: 1.")] = None,
    seed: Annotated[int | None, number(0, 2**64 - 1, "Default: a random one, which is recorded.")] = None,
    scheduler: Annotated[str | None, typer.Option(help="Such as ddim, euler or dpm++. Default: the model's.")] = None,
    revision: Annotated[str | None, typer.Option(help="A hub model's branch, tag or commit.")] = None,
    model_path: Annotated[str | None, typer.Option(metavar="FOLDER", help="In place of a preset's model.")] = None,
    config_from: Annotated[
        str | None, typer.Option(metavar="MODEL", help="The folder or hub id with what a single file lacks.")
    ] = None,
    transformer_path: Annotated[
        str | None, typer.Option(metavar="PATH", help="A folder or file in place of the model's denoiser.")
    ] = None,
    lora: Annotated[list[str] | None, typer.Option(metavar="PATH[:SCALE]", help="A LoRA. Repeatable.")] = None,
    lora_path: Annotated[str | None, typer.Option(metavar="PATH", help="A LoRA's file, or its folder.")] = None,
    allow_partial_lora: Annotated[
        bool, typer.Option("--allow-partial-lora", help="Leave out what cannot be applied of a LoRA.")
    ] = False,
    vae_tiling: Annotated[bool, typer.Option("--vae-tiling", help="Encode and decode in tiles.")] = False,
    vae_slicing: Annotated[bool, typer.Option("--vae-slicing", help="Decode one of a batch at a time.")] = False,
    **keywords: Any,
) -> tuple[Job, list[Prompt]]:
    tuned: SettingsFile | None = keywords.pop("tuned")
    options = {name: value for name, value in keywords.items() if value is not None}
    borrowed = {name: options.pop(name) for name in cache_dit_flags.FLAGS if name in options}
    options = cache_dit_flags.with_compile_flags(options, borrowed)
    options = cache_dit_flags.with_attention_flag(options, borrowed)
    options = cache_dit_flags.with_parallel_flag(options)
    options = cache_dit_lossy_flags.with_cache_flags(options, borrowed)
    options = cache_dit_lossy_flags.with_quantize_flags(options, borrowed)
    if tuned is not None:
        options = tuned.options() | options
        steps, scheduler = steps or tuned.steps, scheduler or tuned.scheduler
    if (step_cache := Options.from_keywords(options).step_cache) is not None:
        options["step_cache"] = str(step_cache)  # one spelling, for the files' settings and ids
    if prompt is not None and prompts is not None:
        raise HotblocksError("--prompt contradicts --prompts. Leave one out.")
    lines = [] if prompts is None else read_prompts(prompts)
    preset = find_preset(model, model_path)
    if "bundle" in options:
        bundle = open_bundle(options["bundle"])
        if lora or lora_path or (preset and preset.lora):
            raise bundle.refusal("its weights are fixed, so it cannot take a LoRA. Leave one of the two out")
    own_lora = choose_lora(lora_path, preset, steps, may_fuse="disable_fuse_lora" not in borrowed)
    own_lora, loras = allowing_partial(own_lora, [parse_lora(text) for text in lora or ()], allow_partial_lora)
    job = Job(
        model=model if preset is None else preset.model if model_path is None else model_path,
        revision=revision,
        preset=preset,
        flags={
            "prompt": lines[0].text if lines else prompt,
            "negative_prompt": negative_prompt,
            "steps": steps,
            "height": height,
            "width": width,
            "frames": frames,
            "fps": fps,
            "guidance_scale": guidance_scale,
            "true_cfg_scale": true_cfg_scale,
            "batch": batch,
            "seed": seed,
        },
        inputs=Inputs(
            image or [], mask, strength, controlnet or [], control_image or [], control_scale or [], control_mode or []
        ),
        config_from=config_from,
        transformer=transformer_path,
        scheduler=scheduler,
        lora=own_lora,
        loras=loras,
        options=options,
        offload=Offload.from_flags(borrowed, has_memory="memory" in options),
        vae_modes=["tiling"] * vae_tiling + ["slicing"] * vae_slicing,
    )
    return job, lines
