"""How much memory a device has, and how much of it is free."""

from __future__ import annotations

from pathlib import Path

import psutil
import torch

_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# For cgroups v2 and v1: the folder, the limit, the use, and the prefix of the page cache's lines in memory.stat.
_CGROUP_FILES = (
    ("", "memory.max", "memory.current", ""),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)
# Pinned memory cannot be swapped, so taking it all brings the host down.
_HOST_SHARE_LEFT = 0.15
_LEAST_HOST_BYTES_LEFT = 2 * 2**30


def free_and_total(device: torch.device) -> tuple[int, int]:
    """A device's free and total bytes. Only what a large allocation could get counts as free."""
    if device.type == "cuda":
        # What torch keeps after this is in CUDA graphs' pools, or in gaps between live tensors.
        torch.cuda.empty_cache()
        return _unreserved_and_total(device)
    if device.type == "xpu":
        return torch.xpu.mem_get_info(device)
    host = psutil.virtual_memory()
    frees, totals = zip((host.available, host.total), *_container_limits(), strict=True)
    return min(frees), min(totals)


def free_for(needed: int, device: torch.device) -> int:
    """A device's free bytes. If `needed` fits beside torch's cache, the cache is neither emptied nor counted."""
    if device.type == "cuda" and (free := _unreserved_and_total(device)[0]) >= needed:
        return free
    return free_and_total(device)[0]


def host_can_spare(count: int) -> bool:
    free, total = free_and_total(torch.device("cpu"))
    return free - count >= max(_HOST_SHARE_LEFT * total, _LEAST_HOST_BYTES_LEFT)


def _unreserved_and_total(device: torch.device) -> tuple[int, int]:
    free, total = torch.cuda.mem_get_info(device)
    allowed = int(total * torch.cuda.get_per_process_memory_fraction(device))
    return max(min(free, allowed - torch.cuda.memory_reserved(device)), 0), allowed


def _container_limits() -> list[tuple[int, int]]:
    """Free and total bytes under each cgroup round this process. psutil sees only the whole machine."""
    lines = _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else []
    groups = {controller: Path(path.lstrip("/")) for _, controller, path in (line.split(":", 2) for line in lines)}
    limits = []
    for controller, limit_file, use_file, prefix in _CGROUP_FILES:
        own = groups.get(controller, Path())
        for folder in (_CGROUPS / controller / group for group in (own, *own.parents)):
            try:
                limit, use = (int((folder / name).read_text()) for name in (limit_file, use_file))
                stat = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            except (OSError, ValueError):  # no such group here, or its limit is "max"
                continue
            cache = sum(int(stat.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
            limits.append((max(limit - use + cache, 0), limit))
    return limits
