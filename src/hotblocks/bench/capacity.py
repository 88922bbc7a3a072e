"""Whether all the peers fit in memory at once, found out before any of them starts."""

from __future__ import annotations

import gc
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil
import torch

from hotblocks.bench.case import Case
from hotblocks.bench.peers import PEERS
from hotblocks.bench.workloads import WORKLOADS
from hotblocks.errors import HotblocksError

GIB = 2**30
# An allowance for each worker: imports or a GPU context, and modest activations.
CPU_WORKER_BYTES, GPU_WORKER_BYTES = 3 * GIB // 4, 2 * GIB


def free_bytes(device: str) -> int:
    if hasattr(backend := torch.get_device_module(device), "mem_get_info"):
        return backend.mem_get_info(device)[0]
    free = psutil.virtual_memory().available
    # In a container psutil sees the host. The file is absent elsewhere, and says "max" where there is no limit.
    with suppress(OSError, ValueError):
        free = min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()) - psutil.Process().memory_info().rss)
    return free


def release_memory(device: str) -> None:
    gc.collect()
    if hasattr(backend := torch.get_device_module(device), "empty_cache"):
        backend.empty_cache()


def require_room(model: torch.nn.Module, case: Case, peers: list[str], free: int) -> None:
    needed = _bytes_needed(model, case, peers)
    if needed <= free:
        return
    fix = "Use fewer --peers, or a smaller model or --dtype."
    if workload := WORKLOADS.get(case.model):
        one, two = (_bytes_needed(workload.skeleton(replace(case, layers=n)), case, peers) for n in (1, 2))
        if one <= free:
            fix = f"Use --layers {1 + (free - one) // (two - one)}, or fewer --peers."
        else:
            fix = "Even one layer is too much: use fewer --peers, or a smaller --model-width."
    raise HotblocksError(
        f"{case.model} needs about {needed / GIB:.1f} GiB to hold {', '.join(peers)} at once, "
        f"and {case.device} has {free / GIB:.1f} GiB free. {fix}"
    )


def _bytes_needed(model: torch.nn.Module, case: Case, peers: list[str]) -> int:
    weights = sum(parameter.numel() for parameter in model.parameters()) * getattr(torch, case.dtype).itemsize
    allowance = CPU_WORKER_BYTES if case.device == "cpu" else GPU_WORKER_BYTES
    return sum(allowance + weights * (2 if PEERS[name].freezes(case.device) else 1) for name in peers)
