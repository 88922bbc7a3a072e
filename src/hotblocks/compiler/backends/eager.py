"""The traced and rewritten graph as plain Python, with no code generation. For debugging and for tests."""

from __future__ import annotations

import runpy
import types
from pathlib import Path

import safetensors.torch
import torch
from torch import fx

from hotblocks._torch import Function

_HEADER = """\
import math
import operator
from math import inf, nan

import torch
from torch import device
"""


def why_unusable(device: torch.device) -> str | None:
    return None


def build(graph: fx.GraphModule, folder: Path, mode: str) -> None:
    constants = {name: constant.contiguous().clone() for name, constant in graph.named_buffers()}
    devices = {name: str(constant.device) for name, constant in constants.items()}
    (folder / "graph.py").write_text(f"{_HEADER}\nDEVICES = {devices!r}\n{graph.code}", encoding="utf-8")
    safetensors.torch.save_file(constants, folder / "constants.safetensors")


def load(folder: Path) -> Function:
    program = runpy.run_path(str(folder / "graph.py"))
    stored = safetensors.torch.load((folder / "constants.safetensors").read_bytes())
    constants = types.SimpleNamespace(**{name: stored[name].to(where) for name, where in program["DEVICES"].items()})
    forward = program["forward"]
    return lambda tensors: forward(constants, *tensors)
