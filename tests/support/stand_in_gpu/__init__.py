"""A stand-in for NVIDIA's driver, cuBLAS and cuDNN, which plays an H100 on a machine that has none.

Everything above it is real: torch's allocator, streams and CUDA graphs, Inductor, Triton and ptxas. It counts what it
is asked to do, and keeps CUDA's rules for capturing. Its kernels do nothing, so it says nothing of values or time.

It has to be loaded before torch, so a process is started on it: `python -m stand_in_gpu -m pytest ...`.
These variables describe the card, and all but the capability may be changed while the process runs:

    STAND_IN_MIB              its memory (81920)
    STAND_IN_GPUS             how many there are (1)
    STAND_IN_CAPABILITY       its compute capability (90)
    STAND_IN_MULTIPROCESSORS  (132)
    STAND_IN_PIN_BYTES        the most that the host will pin (no limit)
    STAND_IN_KEEPS_BYTES      1 makes copies move real bytes. Otherwise numbers read back as 0, and a bool as true.
"""

import contextlib
import ctypes
import hashlib
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from filelock import FileLock

IS_LOADED = "STAND_IN_LIBRARY" in os.environ
KERNELS = ("torch_kernels", "triton_kernels", "matrix_products", "cudnn_kernels")
COPIES = ("device_copies", "pinned_copies", "pageable_copies", "copies_to_host")
_SOURCES = sorted(path for path in Path(__file__).parent.iterdir() if path.suffix in (".cpp", ".h"))


def why_unavailable():
    if sys.platform != "linux":
        return "the stand-in GPU needs Linux"
    if not all(folder.is_dir() for folder in _header_folders()):
        return "the stand-in GPU needs a CUDA 13 build of torch, with NVIDIA's headers and Triton"
    return None if shutil.which("g++") else "the stand-in GPU needs g++"


def environment():
    """The variables of a process that runs on the stand-in, as its children then do too."""
    library = _build()
    return {
        **os.environ,
        "STAND_IN_LIBRARY": str(library),
        "LD_PRELOAD": str(library),
        "TRITON_LIBCUDA_PATH": str(library.parent),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        # Graphs that were tuned on made-up times must stay out of the user's own caches.
        "HOTBLOCKS_CACHE": str(library.parent / "store"),
        "TORCHINDUCTOR_CACHE_DIR": str(library.parent / "inductor"),
        "TRITON_HOME": str(library.parent),
    }


def counts():
    """All that the driver has been asked for, by kind. Work that a graph replays is `replayed_` and its kind."""
    read = ctypes.CDLL(os.environ["STAND_IN_LIBRARY"]).stand_in_counts
    read.restype = ctypes.c_char_p
    return Counter({kind: int(amount) for kind, amount in map(str.split, read().decode().splitlines())})


@contextlib.contextmanager
def counted():
    """Gives a Counter that holds, on leaving, what was asked for in between."""
    before, found = counts(), Counter()
    yield found
    found.update(counts() - before)


def launches(found):
    """How many times the host handed the device something to do."""
    return sum(found[kind] for kind in (*KERNELS, *COPIES, "replays"))


def _header_folders():
    packages = Path(importlib.util.find_spec("torch").origin).parent.parent
    # The runtime's headers include a folder `crt`, which only Triton ships.
    return [packages / owner / "include" for owner in ("nvidia/cu13", "nvidia/cudnn", "triton/backends/nvidia")]


def _build():
    headers = [f"-I{folder}" for folder in _header_folders()]
    version = hashlib.sha256(b"".join([*map(str.encode, headers), *map(Path.read_bytes, _SOURCES)])).hexdigest()[:12]
    folder = Path(tempfile.gettempdir(), f"hotblocks-stand-in-{os.getuid()}-{version}")
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.stat().st_uid != os.getuid():
        raise PermissionError(f"{folder} is another user's. Set TMPDIR to a folder of your own.")
    library, link = folder / "libcuda.so.1", folder / "libcuda.so"  # Triton links against the second
    with FileLock(folder / "lock"):
        if not link.exists():
            sources = [path for path in _SOURCES if path.suffix == ".cpp"]
            flags = ["-std=c++17", "-shared", "-fPIC", "-Wl,-Bsymbolic", f"-Wl,-soname,{library.name}"]
            subprocess.run(["g++", *flags, *headers, *sources, "-o", library], check=True)
            link.symlink_to(library.name)
    return library
