"""What a compiled graph depends on besides its block and its arguments."""

from __future__ import annotations

import contextlib
import functools
import os
import platform
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from hotblocks import _torch
from hotblocks.compiler.software import software


class Settings(NamedTuple):
    """Switches that a program can flip between two calls, and that decide what a graph is traced or compiled to."""

    autocast: torch.dtype | None
    threads: int | None  # Generated loops are cut for this many.
    default_dtype: torch.dtype
    default_device: torch.device | None
    kernels: tuple[Any, ...]
    inductor: _torch.InductorOverrides


def settings(device_type: str) -> Settings:
    modes = _torch.function_modes()
    return Settings(
        torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None,
        torch.get_num_threads() if device_type == "cpu" else None,
        torch.get_default_dtype(),
        _torch.device_set_by(modes[-1]) if modes else None,
        _torch.kernel_settings(),
        _torch.inductor_overrides(),
    )


@contextlib.contextmanager
def applied(wanted: Settings, device_type: str) -> Iterator[None]:
    """Applies another process's settings, to build a graph for it. The global switches are not set back."""
    torch.set_num_threads(wanted.threads or torch.get_num_threads())
    torch.set_default_dtype(wanted.default_dtype)
    _torch.set_kernel_settings(wanted.kernels)
    with (
        torch.autocast(device_type, wanted.autocast) if wanted.autocast else contextlib.nullcontext(),
        wanted.default_device or contextlib.nullcontext(),
        wanted.inductor.applied(),
    ):
        yield


def inductor_variables() -> list[tuple[str, str]]:
    """The environment variables from which Inductor takes settings that affect generated code."""
    given = ((name, value) for name, value in os.environ.items() if name.startswith("TORCHINDUCTOR_"))
    return sorted((name, value) for name, value in given if _torch.affects_generated_code(name))


@functools.cache
def installation(device: torch.device) -> dict[str, str]:
    """The software and hardware in use. A stored graph is stale once any of these differs."""
    return {
        **software(),
        "torch": f"{torch.__version__} {torch.version.git_version}",
        "CPU": _cpu(),
        "GPU": _gpu(device),
    }


def cpu_name() -> str:
    return str(torch.cpu.get_capabilities().get("cpu_name", ""))


def _cpu() -> str:
    features = sorted(name for name, present in torch.cpu.get_capabilities().items() if present is True)
    return " ".join([platform.machine(), cpu_name(), torch.backends.cpu.get_cpu_capability(), *features])


def _gpu(device: torch.device) -> str:
    if device.type != "cuda":
        return device.type
    card = torch.cuda.get_device_properties(device)
    return f"{card.name} {card.major}.{card.minor}"
