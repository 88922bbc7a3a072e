"""What a compiled graph depends on besides its block and its arguments."""

from __future__ import annotations

import functools
import platform
from typing import Any

import torch

from hotblocks import _torch
from hotblocks.compiler.software import software


def settings(device_type: str) -> tuple[Any, ...]:
    """Switches that a program can flip between two calls. The first is the autocast dtype, or None."""
    autocast = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None
    threads = torch.get_num_threads() if device_type == "cpu" else None  # generated loops are cut for this many
    return autocast, threads, torch.get_default_dtype(), *_torch.kernel_settings()


@functools.cache
def installation(device: torch.device) -> dict[str, str]:
    """Software and hardware. A stored graph is stale once any of these differs."""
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
