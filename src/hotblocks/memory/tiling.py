"""Decodes in tiles when decoding whole would not fit."""

from __future__ import annotations

import inspect
import re
from typing import Any, Protocol

import torch
from torch import nn

from hotblocks.byte_sizes import format_size
from hotblocks.errors import is_out_of_memory
from hotblocks.memory import activations, capacity

_TILE_SIZE = re.compile("tile_(sample|latent)_(min|stride)_(size|height|width)")
_SMALLEST_TILE = 8  # in latents


class Notes(Protocol):
    """Where tiling reports what it did."""

    def note(self, message: str) -> None: ...

    def notify(self, message: str) -> None: ...


class _Decode:
    """Stands in for a VAE's `decode`, and chooses at each call, by free memory, whether to slice or tile."""

    def __init__(self, vae: Any, notes: Notes) -> None:
        self._vae, self._notes = vae, notes

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(type(self._vae).decode.__get__(self._vae))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        vae, decode = self._vae, type(self._vae).decode
        latents: Any = next(iter((*args, *kwargs.values())), None)
        if torch.compiler.is_compiling() or vae.use_tiling or getattr(latents, "ndim", 0) < 4:
            return decode(vae, *args, **kwargs)
        scale, is_video = activations.pixels_a_latent(vae), latents.ndim == 5 and latents.shape[2] > 1
        a_pixel = activations.decoding_bytes(vae, 1, latents.dtype, is_video=is_video)
        pixels = latents.shape[-2] * latents.shape[-1] * scale**2
        needed = a_pixel * pixels * (1 if getattr(vae, "use_slicing", False) else len(latents))
        if needed <= (free := capacity.free_for(needed, latents.device)):
            try:
                return decode(vae, *args, **kwargs)
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
            reason, free = "ran out of memory", needed // 2
        else:
            reason = f"needs about {format_size(needed)}, which is more than is free"
        settings: dict[str, Any] = {"use_slicing": True} if hasattr(vae, "use_slicing") else {}
        if settings and len(latents) > 1 and a_pixel * pixels <= free:
            self._notes.note(f"Decoding one picture at a time, since decoding the batch {reason}.")
        else:
            settings |= {"use_tiling": True, **_tile_sizes(vae, free // max(a_pixel, 1), scale)}
            self._notes.notify(
                f"Decoding in tiles, which changes the picture slightly, since decoding it whole {reason}. "
                "To avoid that, lower `memory`."
            )
        before = {name: getattr(vae, name) for name in settings}
        try:
            vars(vae).update(settings)
            return decode(vae, *args, **kwargs)
        finally:
            vars(vae).update(before)


def _tile_sizes(vae: Any, most_pixels: int, scale: int) -> dict[str, int]:
    """The VAE's tile sizes, halved until a tile fits. By default one can be as large as a whole picture."""
    sizes = {name: size for name, size in vars(vae).items() if _TILE_SIZE.fullmatch(name) and type(size) is int}
    while sizes and max(sizes.values()) ** 2 > most_pixels:
        in_latents = [size if "latent" in name else size / scale for name, size in sizes.items()]
        if any(size % 2 or size < 2 * _SMALLEST_TILE for size in in_latents):
            break
        sizes = {name: size // 2 for name, size in sizes.items()}
    return sizes


def install(model: nn.Module, notes: Notes) -> None:
    if hasattr(model, "use_tiling") and hasattr(model, "decoder") and hasattr(type(model), "decode"):
        vars(model).setdefault("decode", _Decode(model, notes))


def uninstall(model: nn.Module) -> None:
    if isinstance(vars(model).get("decode"), _Decode):
        del model.decode
