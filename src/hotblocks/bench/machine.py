"""Describes the hardware and software that a result was measured on."""

from __future__ import annotations

import platform
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from hotblocks.compiler.software import library_version


def describe_machine(device: str) -> dict[str, Any]:
    backend = torch.get_device_module(device)
    return {
        "processor": backend.get_device_name(device) if hasattr(backend, "get_device_name") else _cpu_name(),
        "threads": torch.get_num_threads(),
        **{package: library_version(package) for package in ("torch", "diffusers", "hotblocks")},
    }


def _cpu_name() -> str:
    name = platform.processor() or platform.machine()
    with suppress(OSError):
        if found := re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            name = found[1]
    # Virtual machines often hide the model number, and the vector width matters more.
    return f"{name} ({torch.backends.cpu.get_cpu_capability()})"
