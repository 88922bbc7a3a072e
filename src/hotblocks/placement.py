"""The one place that decides device and dtype."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from hotblocks import _torch
from hotblocks.errors import HotblocksError
from hotblocks.options import DTYPE_NAMES


@dataclass(frozen=True)
class Placement:
    """Where a model goes. None leaves it as it is. `notes` tell the user what was chosen for them, and why."""

    device: torch.device | None
    dtype: torch.dtype | None
    notes: tuple[str, ...] = ()


def choose_device(asked: str | torch.device) -> torch.device:
    """The device that was asked for, checked; for "auto", the fastest one present."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if asked == "auto":
        asked = accelerator or "cpu"
    present = ["cpu"]
    if accelerator is not None:
        present += [f"{accelerator.type}:{index}" for index in range(torch.accelerator.device_count())]
    try:
        device = torch.device(asked.strip().lower() if isinstance(asked, str) else asked)
    except (RuntimeError, TypeError):
        raise HotblocksError(f"{asked!r} is not a device. Use auto or one of {', '.join(present)}.") from None
    if device.type == "cpu":
        return torch.device("cpu")
    if f"{device.type}:{device.index or 0}" not in present:
        raise HotblocksError(f"This machine has no {device} device that torch can use. Use {' or '.join(present)}.")
    return torch.device(device.type, torch.accelerator.current_device_index()) if device.index is None else device


def choose_dtype(asked: str | torch.dtype, device: torch.device, *, has_vae: bool) -> tuple[torch.dtype, str | None]:
    """The dtype that was asked for, checked; for "auto", the fastest sound one. With it, what the user should know."""
    if asked == "auto":
        return _fastest_sound_dtype(device, has_vae)
    name = str(asked).strip().lower().removeprefix("torch.")
    name = DTYPE_NAMES.get(name, name)
    if name not in DTYPE_NAMES.values():
        raise HotblocksError(f"dtype cannot be {asked!r}. Use auto, fp32, bf16 or fp16.")
    dtype = getattr(torch, name)
    if device.type == "cpu" and dtype.itemsize == 2 and not _torch.cpu_computes_in(dtype):
        return dtype, f"This CPU has no {name} instructions, so float32 is likely to be faster."
    return dtype, None


def _fastest_sound_dtype(device: torch.device, has_vae: bool) -> tuple[torch.dtype, str]:
    if not has_vae:
        return torch.float32, "Chose float32: this model denoises pixels, which half precision would round each step."
    if device.type == "cpu":
        if _torch.cpu_computes_in(torch.bfloat16):
            return torch.bfloat16, "Chose bfloat16: this CPU has instructions for it."
        return torch.float32, "Chose float32: this CPU has no bfloat16 instructions."
    if device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.float32, "Chose float32: this GPU has no bfloat16, and some models overflow in float16."
    return torch.bfloat16, "Chose bfloat16: this GPU has instructions for it."


def choose_placement(
    device: str | torch.device | None, dtype: str | torch.dtype | None, *, current: torch.device, has_vae: bool
) -> Placement:
    chosen_device = None if device is None else choose_device(device)
    notes = []
    if device == "auto" and chosen_device is not None:
        reason = "torch finds no GPU" if chosen_device.type == "cpu" else "it is the fastest device present"
        notes.append(f"Chose {chosen_device}: {reason}.")
    chosen_dtype = None
    if dtype is not None:
        chosen_dtype, note = choose_dtype(dtype, chosen_device or current, has_vae=has_vae)
        notes += [note] if note else []
    return Placement(chosen_device, chosen_dtype, tuple(notes))


def weights_to_cast(model: torch.nn.Module, dtype: torch.dtype | None) -> list[torch.Tensor]:
    """As loading in that dtype does, and `model.to(dtype)` does not, it spares the layers that must stay in float32."""
    if dtype is None:
        return []
    # Text encoders' rotary frequencies are computed, not loaded, and rounding them shifts every position.
    spared = {"inv_freq", *(getattr(model, "_keep_in_fp32_modules", None) or ())} if dtype.itemsize < 4 else set()
    named = (*model.named_parameters(), *model.named_buffers())
    return [tensor for name, tensor in named if tensor.is_floating_point() and spared.isdisjoint(name.split("."))]


def cast(model: torch.nn.Module, dtype: torch.dtype | None) -> None:
    for tensor in weights_to_cast(model, dtype):
        tensor.data = tensor.data.to(dtype)
