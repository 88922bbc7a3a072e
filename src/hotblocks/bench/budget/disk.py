"""The scratch folder, and the random checkpoint that is written there."""

from __future__ import annotations

import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import psutil
import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from hotblocks.bench.processes import CARETAKER, Worker
from hotblocks.bench.weights import random_weights
from hotblocks.byte_sizes import format_size
from hotblocks.errors import HotblocksError, first_line
from hotblocks.files import cache_folder

SHARD_BYTES = 2**30
_COMPILER_BYTES = 2**30  # precompiled headers and the like
_FIX = "Set HOTBLOCKS_CACHE to a folder on another disk"


@contextmanager
def scratch_folder(needed: int) -> Iterator[Path]:
    """A temporary folder on a disk with `needed` bytes free, which is removed even if this process is killed.

    It is under the cache folder, because the system's temporary one is often in memory, where no file is ever uncached.
    """
    parent = cache_folder()
    with ExitStack() as stack:
        try:
            parent.mkdir(parents=True, exist_ok=True)
            _require_disk(parent, needed + _COMPILER_BYTES)
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="hotblocks-bench-", dir=parent)))
        except OSError as error:
            raise HotblocksError(f"Cannot write in {parent}: {error.strerror}. {_FIX}.") from None
        stack.callback(Worker(CARETAKER, scratch, {}).kill)
        yield scratch


def _require_disk(folder: Path, needed: int) -> None:
    mounts = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    real = folder.resolve()
    if next((mounts[place] for place in (real, *real.parents) if place in mounts), None) in ("tmpfs", "ramfs"):
        raise HotblocksError(f"{folder} is in memory, and weights must stream from a disk. {_FIX}.")
    if (free := shutil.disk_usage(folder).free) < needed:
        raise HotblocksError(
            f"This run needs {format_size(needed)} in {folder}, which has {format_size(free)} free. "
            f"{_FIX}, or use fewer --layers or --peers."
        )


def write_checkpoint(skeleton: Any, dtype: torch.dtype, folder: Path, shard_bytes: int = SHARD_BYTES) -> None:
    """Write random weights as `save_pretrained` would, holding only one shard in memory at a time."""
    shards: list[list[str]] = [[]]
    filled = 0
    for name, parameter in skeleton.named_parameters():
        if filled >= shard_bytes:
            shards.append([])
            filled = 0
        shards[-1].append(name)
        filled += parameter.numel() * dtype.itemsize
    weights = random_weights(skeleton, torch.device("cpu"), dtype)
    weight_map: dict[str, str] = {}
    try:
        skeleton.save_config(folder)
        for number, names in enumerate(shards, 1):
            file = f"diffusion_pytorch_model-{number:05}-of-{len(shards):05}.safetensors"
            save_file(dict(next(weights) for _ in names), folder / file, {"format": "pt"})
            weight_map.update(dict.fromkeys(names, file))
        index = json.dumps({"metadata": {}, "weight_map": weight_map})
        (folder / "diffusion_pytorch_model.safetensors.index.json").write_text(index)
    except (OSError, SafetensorError) as error:
        raise HotblocksError(f"Cannot write the weights in {folder} ({first_line(error)}). {_FIX}.") from None
