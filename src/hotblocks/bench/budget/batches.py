"""Decides which rows are in memory together. The resident row stays throughout, and the others join it in batches."""

from __future__ import annotations

from dataclasses import dataclass

from hotblocks.bench.capacity import GIB, GPU_WORKER_BYTES

WORKER_BYTES = GIB  # imports and activations
# torch rounds pinned tensors up to a power of two.
_PINNED_OVERHEAD = 1.5


@dataclass(frozen=True)
class Headroom:
    """What the free memory can hold during a comparison."""

    resident_fits: bool
    files_fit: bool  # in the page cache, beside the processes
    rows_at_once: int


def find_headroom(
    weights: int, budget: int, host_free: int, device_free: int | None, *, want_resident: bool
) -> Headroom:
    """Work out what fits, from sizes in bytes. `device_free` is None on a CPU."""
    free, allowance = (host_free, WORKER_BYTES) if device_free is None else (device_free, GPU_WORKER_BYTES)
    row, resident = min(budget, weights) + allowance, weights + allowance
    resident_fits = want_resident and resident + row <= free
    free -= resident * resident_fits
    if device_free is not None:
        pinned_copies = host_free // int(weights * _PINNED_OVERHEAD + 2 * WORKER_BYTES)
        return Headroom(resident_fits, True, max(1, min(free // row, pinned_copies)))
    files_fit = weights + row <= free
    return Headroom(resident_fits, files_fit, max(1, (free - weights * files_fit) // row))
