"""The one place that decides device and dtype."""

from __future__ import annotations

import re
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from hotblocks import _torch, launch
from hotblocks.bundles.folder import Bundle, open_bundle
from hotblocks.compiler.backends import ENGINES
from hotblocks.dtypes import dtype_name
from hotblocks.errors import HotblocksError
from hotblocks.memory import uploads
from hotblocks.memory.streams import has_own_memory
from hotblocks.model.casting import cast
from hotblocks.model.components import components_of
from hotblocks.options import DTYPE_NAMES, Options
from hotblocks.parallel.devices import own_device

_CPU = torch.device("cpu")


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


def choose_placement(options: Options, *, has_vae: bool, current: torch.device = _CPU) -> Placement:
    """Where a model that is now on `current` goes. A bundle, an engine or this process's rank narrows the choice."""
    bundle = None if options.bundle is None else open_bundle(options.bundle)
    backend, notes = options.backend if bundle is None else bundle.manifest["backend"], []
    device = None if options.device is None else choose_device(options.device)
    if options.device == "auto" and device is not None:
        reason = "torch finds no GPU" if device.type == "cpu" else "it is the fastest device present"
        if device.type != "cpu" and _needs_cpu(backend, device, is_bundle=bundle is not None):
            device, reason = _CPU, f"the {backend} back end cannot run on {device} here"
    if (own := _rank_device(options, device or current)) != (device or current):
        device = own
    if options.device == "auto":
        notes.append(f"Chose {device}: {reason}.")
    dtype, made_for = None, _dtype_of(bundle) if bundle else None
    if (asked := options.dtype) is not None:
        if asked == "auto" and (bundle or (backend == "onnx" and own.type == "cpu")):
            asked = made_for or "float32"
            notes.append(
                f"Chose {asked}: {'the bundle was made in it' if bundle else 'ONNX Runtime needs it on a CPU'}."
            )
        dtype, note = choose_dtype(asked, own, has_vae=has_vae)
        notes += [note] if note else []
        # Weights that were rounded to another dtype would never match the bundle again.
        if bundle and dtype_name(dtype) != made_for:
            raise bundle.refusal(f"it was made for {made_for}, not {dtype_name(dtype)}. Use that dtype")
    if bundle is None and options.compile and backend in ENGINES and (lack := ENGINES[backend].why_unusable(own)):
        raise HotblocksError(f"{lack[0].upper()}{lack[1:]}.")  # It was asked for by name, so eager would help nobody.
    return Placement(device, dtype, tuple(notes))


def place(model: Any, placement: Placement) -> list[str]:
    """Cast and move a pipeline or module. Returns the notes for its report."""
    for component in components_of(model).values():
        cast(component, placement.dtype)
    if (device := placement.device) is None:
        return []
    notes: list[str] = []
    is_staged = device.type != "cpu" and has_own_memory(device)
    with uploads.uploading(notes.append) as upload, uploads.StagedMoves(device, upload) if is_staged else nullcontext():
        model.to(device)
    return notes


def _needs_cpu(backend: str, device: torch.device, *, is_bundle: bool) -> bool:
    if backend == "onnx":
        return ENGINES[backend].why_unusable(device) is not None
    return backend == "openvino" or (backend == "aoti" and is_bundle)


def _dtype_of(bundle: Bundle) -> str:
    with bundle.reading():
        return str(bundle.manifest["dtype"])


def _rank_device(options: Options, device: torch.device) -> torch.device:
    """This rank's own device of that kind. The other ranks are met first, since they must all choose different ones."""
    if options.parallel is None or not launch.has_others():
        return device
    from hotblocks.parallel.ranks import join  # which imports torch.distributed

    join()
    return own_device(device, was_named=re.search(r":\d", str(options.device)) is not None)
