"""AOTInductor: one shared library a graph, which loads in milliseconds and needs no compiler to run."""

from __future__ import annotations

import shutil
from pathlib import Path

import torch
from torch import fx

from hotblocks import _torch
from hotblocks.compiler import kernels
from hotblocks.compiler.backends import inductor
from hotblocks.compiler.backends.plain_paths import plain_inductor_folders, plain_scratch

_OPTIONS = {
    # The wrapper only calls kernels, and optimising it takes minutes for a UNet.
    "aot_inductor.compile_wrapper_opt_level": "O0",
    # Two headers cost more to precompile than one or two graphs save, and a killed build can leave them broken.
    "aot_inductor.precompile_headers": False,
}


def why_unusable(device: torch.device) -> str | None:
    if device.type != "cpu":
        return f'the aoti back end runs on the CPU only. Use backend="inductor" on {device.type}'
    return inductor.why_unusable(device)


def build(graph: fx.GraphModule, folder: Path, mode: str) -> None:
    kernels.save(graph, folder)
    with plain_inductor_folders(), plain_scratch(folder) as scratch:
        library = Path(scratch, "graph.so")
        # Otherwise Inductor sizes its buffers for this machine's cores, yet starts a thread for each of another's.
        threads = {"cpp.threads": torch.get_num_threads()}
        _torch.aoti_compile(graph, library, {**_torch.inductor_options(mode), **_OPTIONS, **threads})
        shutil.move(library, folder / "graph.so")
        # Operators with no C entry point are listed here. The loader looks for the list under the library's name.
        for operators in Path(scratch).glob("*.wrapper.json"):
            shutil.move(operators, folder / "graph.json")


def load(folder: Path) -> _torch.Function:
    kernels.load(folder)
    return _torch.aoti_load(folder / "graph.so")
