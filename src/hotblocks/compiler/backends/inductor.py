"""Inductor with its Python wrapper, as torch.compile builds it, saved whole. The default on a GPU."""

from __future__ import annotations

import sys
from pathlib import Path

import torch
from torch import fx

from hotblocks import _torch
from hotblocks.compiler import kernels
from hotblocks.compiler.backends.plain_paths import plain_inductor_folders

_TRITON_KERNELS = "triton.bin"
_GET_A_COMPILER = {
    "darwin": "Run `xcode-select --install`",
    "win32": "Install Visual Studio's C++ build tools, and start from their developer prompt",
}


def why_unusable(device: torch.device) -> str | None:
    if device.type == "cpu" and not _torch.has_cpp_compiler():
        fix = _GET_A_COMPILER.get(sys.platform, "Install g++ (`apt install g++`), or name one in CXX")
        return f"no C++ compiler was found. {fix}"
    if device.type in ("cuda", "xpu") and not _torch.has_triton():
        package = "triton-windows" if sys.platform == "win32" else "triton"
        return f"Triton is missing or does not support this GPU. Run `pip install {package}`"
    return None


def build(graph: fx.GraphModule, folder: Path, mode: str) -> None:
    kernels.save(graph, folder)
    with plain_inductor_folders():
        _torch.inductor_compile(graph, folder / "graph.bin", _torch.inductor_options(mode))


def tune(folder: Path, tensors: list[torch.Tensor]) -> None:
    """Runs the graph once, so that Inductor picks its Triton kernels' launch settings. Keeps those and the binaries."""
    with plain_inductor_folders(), torch.no_grad(), torch.autocast("cuda", enabled=False):
        with _torch.loaded_triton_kernels() as found:
            function = _torch.inductor_load(folder / "graph.bin")
        function(tensors)
        _torch.save_triton_kernels(found, folder / _TRITON_KERNELS)


def load(folder: Path) -> _torch.Function:
    kernels.load(folder)
    with plain_inductor_folders():
        if (folder / _TRITON_KERNELS).exists():
            _torch.load_triton_kernels(folder / _TRITON_KERNELS)
        return _torch.inductor_load(folder / "graph.bin")
