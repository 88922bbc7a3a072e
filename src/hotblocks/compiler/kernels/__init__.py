"""Hand-written CPU kernels. They are compiled when a graph first needs them, and each such graph is stored with a copy.

A build's operators have a namespace of their own, so a bundle from another release runs its kernels beside today's.
"""

from __future__ import annotations

import functools
import hashlib
import os
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx

_PREFIX = "hotblocks_"
_INSTRUCTIONS = {"AVX2": ["-mavx2", "-mfma"], "AVX512": ["-mavx512f", "-mavx512dq", "-mavx512vl", "-mfma"]}
# Not -ffast-math: the kernels count on rounding, and must pass NaNs on.
_FLAGS = ["-std=c++20", "-O2", "-ffp-contract=fast", "-fPIC", "-shared", "-fvisibility=hidden"]
_LOADING = threading.Lock()
_loaded: dict[str, bytes] = {}  # by namespace. The file may be evicted before another graph needs a copy.


class KernelBuildError(Exception):
    """The kernels did not compile. The message is the compiler's first complaint."""


def suit_this_machine() -> bool:
    return sys.platform == "linux" and torch.backends.cpu.get_cpu_capability() in _INSTRUCTIONS


@functools.cache
def operators() -> Any:
    """The operators of operators.cpp, ready to be traced."""
    sources = Path(__file__).parent
    flags = [*_FLAGS, *_INSTRUCTIONS[torch.backends.cpu.get_cpu_capability()]]
    texts = [source.read_bytes() for source in sorted(sources.iterdir()) if source.suffix in (".cpp", ".h")]
    namespace = _PREFIX + hashlib.sha256(repr([texts, flags]).encode()).hexdigest()[:12]
    if namespace not in _loaded:
        with tempfile.TemporaryDirectory(prefix="hotblocks-") as folder:
            _compile(sources / "operators.cpp", [*flags, f"-DNAMESPACE={namespace}"], Path(folder, f"{namespace}.so"))
            try:
                load(Path(folder))
            except OSError as error:
                raise KernelBuildError(str(error.__cause__ or error)) from error
    torch.library.register_fake(f"{namespace}::convolution", _convolution_layout)
    torch.library.register_fake(f"{namespace}::linear", lambda x, weight, *rest: x.new_empty(x.shape[0], len(weight)))
    torch.library.register_fake(f"{namespace}::attention", _attention_layout)
    return getattr(torch.ops, namespace)


def save(module: fx.GraphModule, folder: Path) -> None:
    for namespace in {getattr(node.target, "namespace", "") for node in module.graph.nodes} & _loaded.keys():
        (folder / f"{namespace}.so").write_bytes(_loaded[namespace])


def load(folder: Path) -> None:
    with _LOADING:
        for library in folder.glob(f"{_PREFIX}*.so"):
            if library.stem not in _loaded:
                contents = library.read_bytes()
                torch.ops.load_library(str(library))
                _loaded[library.stem] = contents


def _compile(source: Path, flags: list[str], library: Path) -> None:
    home = Path(torch.__file__).parent
    compiler = os.environ.get("CXX", "g++")  # as Inductor chooses it
    paths = ["-isystem", str(home / "include"), str(source), "-o", str(library), "-L", str(home / "lib"), "-ltorch_cpu"]
    try:
        subprocess.run([compiler, *flags, *paths], capture_output=True, text=True, errors="replace", check=True)
    except subprocess.CalledProcessError as error:
        complaints = [line for line in error.stderr.splitlines() if "error" in line]
        raise KernelBuildError(next(iter(complaints), f"{compiler} ended with status {error.returncode}")) from error
    except OSError as error:
        raise KernelBuildError(f"{compiler} cannot be run ({error.strerror})") from error


def _convolution_layout(image: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    factor = 2 if rest[-1] else 1
    count, _, height, width = image.shape
    return image.new_empty(count, factor * height, factor * width, weight.shape[0]).permute(0, 3, 1, 2)


def _attention_layout(query: Tensor, *rest: Any) -> Tensor:
    count, heads, tokens, features = query.shape
    return query.new_empty(count, tokens, heads, features).transpose(1, 2)
