"""The sizes that a pipeline can take. Given another, many round it and carry on."""

from __future__ import annotations

import math
from typing import Any

from hotblocks.errors import HotblocksError


def check_sizes(pipe: Any, height: int | None, width: int | None, frames: int | None) -> None:
    for axis, (flag, size) in enumerate((("--height", height), ("--width", width))):
        if size is not None and size % (step := _spatial_step(pipe, axis)):
            raise HotblocksError(f"{flag} {size} is not a multiple of {step}, as this model needs. {_use(size, step)}")
    step = _first_attribute(pipe, "vae_scale_factor_temporal", "vae_temporal_compression_ratio")
    if frames is not None and (frames - 1) % step:
        raise HotblocksError(
            f"--frames {frames} is not 1 more than a multiple of {step}, as this model needs. {_use(frames, step, 1)}"
        )


def default_side(pipe: Any) -> int | None:
    """A UNet's own picture size. Given only one side, Stable Diffusion would reset both to it."""
    latent = pipe.unet.config.get("sample_size") if getattr(pipe, "unet", None) is not None else None
    return latent * pipe.vae_scale_factor if isinstance(latent, int) and hasattr(pipe, "vae_scale_factor") else None


def size_like(pipe: Any, size: tuple[int, int], height: int | None, width: int | None) -> dict[str, int]:
    """The nearest that the pipeline takes to an image's (width, height), keeping its shape if one side is given."""
    scale = height / size[1] if height else width / size[0] if width else 1

    def side(pixels: int, axis: int) -> int:
        step = _spatial_step(pipe, axis)
        return max(round(pixels * scale) // step, 1) * step

    return {"height": height or side(size[1], 0), "width": width or side(size[0], 1)}


def _spatial_step(pipe: Any, axis: int) -> int:
    shrink = _first_attribute(pipe, "vae_scale_factor_spatial", "vae_spatial_compression_ratio", "vae_scale_factor")
    patch = getattr(getattr(pipe, "transformer", None), "config", {}).get("patch_size") or 1
    steps = [shrink * (patch if isinstance(patch, int) else patch[axis - 2])]
    # Flux packs its patches outside the model, and tells only its image processor.
    processor = getattr(pipe, "image_processor", None)
    steps.append(getattr(processor, "config", {}).get("vae_scale_factor", 1))
    if getattr(pipe, "unet", None) is not None:
        steps.append(8)  # these pipelines insist on it, whatever their VAE
    return math.lcm(*steps)


def _first_attribute(pipe: Any, *names: str) -> int:
    return next((value for name in names if isinstance(value := getattr(pipe, name, None), int)), 1)


def _use(size: int, step: int, offset: int = 0) -> str:
    below = size - (size - offset) % step
    return f"Use {below} or {below + step}." if below > 0 else f"Use {below + step}."
