"""Decodes in tiles when decoding whole would not fit."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import nn

from hotblocks.byte_sizes import format_size
from hotblocks.errors import is_out_of_memory
from hotblocks.plan import activations, capacity
from hotblocks.runtime.session import Session


class _Decode:
    """Decides at each call, since only then are the size of the picture and the free memory known."""

    def __init__(self, vae: Any, session: Session) -> None:
        self._vae, self._session = vae, session

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(type(self._vae).decode.__get__(self._vae))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        vae, decode = self._vae, type(self._vae).decode
        latents: Any = next(iter((*args, *kwargs.values())), None)
        if torch.compiler.is_compiling() or vae.use_tiling or getattr(latents, "ndim", 0) < 4:
            return decode(vae, *args, **kwargs)
        needed = activations.decoding_bytes(vae, latents)
        if needed <= capacity.free_and_total(latents.device)[0]:
            try:
                return decode(vae, *args, **kwargs)
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
            reason = "ran out of memory"
        else:
            reason = f"needs about {format_size(needed)}, which is more than is free"
        self._session.notify(
            f"Decoding in tiles, which changes the picture slightly, since decoding it whole {reason}. "
            "To avoid that, lower `memory`."
        )
        before = {name: getattr(vae, name) for name in ("use_tiling", "use_slicing") if hasattr(vae, name)}
        try:
            vars(vae).update(dict.fromkeys(before, True))
            return decode(vae, *args, **kwargs)
        finally:
            vars(vae).update(before)


def install(model: nn.Module, session: Session) -> None:
    if hasattr(model, "use_tiling") and hasattr(model, "decoder") and hasattr(type(model), "decode"):
        vars(model).setdefault("decode", _Decode(model, session))


def uninstall(model: nn.Module) -> None:
    if isinstance(vars(model).get("decode"), _Decode):
        del model.decode
