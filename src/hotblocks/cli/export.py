"""`hotblocks export`."""

from __future__ import annotations

import json
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from hotblocks.bundles.folder import check_destination
from hotblocks.bundles.ranges import BACKENDS, check_backend, parse_ranges
from hotblocks.cli.flags import AsJson, ModelPath, Revision
from hotblocks.errors import HotblocksError
from hotblocks.generation.presets import find_preset

_NOT_IN_A_BUNDLE = {
    "--step-cache": "A bundle computes every step. To skip some, use `generate --step-cache` with no bundle.",
    "--quantize": "A bundle's weights are not quantised. For fewer bits, use `generate --quantize` with no bundle.",
}


class ExportCommand(TyperCommand):
    """Gives the reason for two flags of `generate` that it lacks."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except typer.TyperException as error:
            if (spelling := getattr(error, "option_name", "")) in _NOT_IN_A_BUNDLE:
                raise HotblocksError(f"export has no {spelling}. {_NOT_IN_A_BUNDLE[spelling]}") from None
            raise


def _sizes(description: str) -> Any:
    return typer.Option(metavar="N[-M]", help=description)


def export(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A hub id, a folder, a .safetensors file or a preset.")],
    backend: Annotated[str, typer.Option(help=f"One of: {', '.join(BACKENDS)}.")],
    output: Annotated[str, typer.Option("--output", "-o", metavar="DIR", help="The bundle's folder.")],
    batch: Annotated[str | None, _sizes("Images at once. Default: 1-4.")] = None,
    height: Annotated[str | None, _sizes("In pixels. Default: from half the model's own to twice it.")] = None,
    width: Annotated[str | None, _sizes("As --height.")] = None,
    tokens: Annotated[str | None, _sizes("The prompt's length. Default: 1-1024, or 77 with CLIP.")] = None,
    static: Annotated[bool, typer.Option("--static", help="Fix the sizes that are left out, too.")] = False,
    guidance_scale: Annotated[
        float | None, typer.Option(min=0, max=1000, help="As in `generate`. Above 1 it may double a fixed batch.")
    ] = None,
    frames: Annotated[int | None, typer.Option(min=1, max=10_000, help="A video's length, which is fixed.")] = None,
    device: Annotated[str | None, typer.Option(help="Where it will compute: auto, cpu, cuda.")] = None,
    dtype: Annotated[str | None, typer.Option(help="The weights' precision: auto, fp32, bf16 or fp16.")] = None,
    revision: Revision = None,
    model_path: ModelPath = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace a bundle that is there.")] = False,
    as_json: AsJson = False,
) -> None:
    """Compile a pipeline's denoiser into a folder that `generate --bundle` runs."""
    sizes: dict[str, Any] = {"batch": batch, "height": height, "width": width, "tokens": tokens}
    check_backend(backend)
    ranges = parse_ranges(sizes, static=static)
    check_destination(output, overwrite=overwrite)
    preset = find_preset(model, model_path)
    if preset is not None and preset.lora is not None:
        raise HotblocksError(f"{model} adds a LoRA, which `export` does not load. Fuse it, and export from Python.")

    from hotblocks import exporting
    from hotblocks.cli.progress import ProgressDisplay
    from hotblocks.loading import open_checkpoint

    display, flags = ProgressDisplay(), preset.flags if preset else {}
    if guidance_scale is None and (static or ("batch" in ranges and not ranges["batch"].is_open)):
        guidance_scale = flags.get("guidance_scale")  # so that the batch is the one that `generate` will have
    call = {"guidance_scale": guidance_scale, "num_frames": frames or flags.get("frames")}
    call |= {name: flags.get(name) for name in ("height", "width")}
    with display.catching_warnings(), display.catching_logs(), display.loading(model):
        source: Any = model
        if preset is not None:
            source = preset.with_own_pipeline(open_checkpoint(model_path or preset.model, revision))
        bundle = exporting.export(
            source,
            output,
            backend=backend,
            static=static,
            kwargs={name: value for name, value in call.items() if value is not None},
            device=device,
            dtype=dtype,
            revision=revision,
            overwrite=overwrite,
            **sizes,
        )
    facts = {name: bundle.manifest[name] for name in ("backend", "dtype", "ranges", "notes")}
    errors = {name: about["errors"] for name, about in bundle.manifest["models"].items()}
    print(
        json.dumps({"format_version": 1, "folder": str(bundle.folder), **facts, "errors": errors})
        if as_json
        else bundle
    )
