"""Back ends turn a traced graph into files, and those files into a function. Each is one module."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Protocol

import torch
from torch import fx

from hotblocks._torch import Function
from hotblocks.compiler.backends import aoti, eager, inductor


class Backend(Protocol):
    def why_unusable(self, device: torch.device) -> str | None:
        """What this machine lacks for building, and how to get it."""

    def build(self, graph: fx.GraphModule, folder: Path, mode: str) -> None: ...

    def load(self, folder: Path) -> Function: ...


BACKENDS: dict[str, Backend] = {"aoti": aoti, "inductor": inductor, "eager": eager}


def resolve_backend(name: str, device: torch.device) -> str:
    if name != "auto":
        return name
    # On CUDA, AOTInductor needs the toolkit's headers, which most users lack. On Windows, a folder cannot be renamed
    # into the store while a library in it is loaded.
    return "aoti" if device.type == "cpu" and sys.platform != "win32" else "inductor"
