"""The rate of the link from host to GPU, which bounds every offloader."""

import time

import torch

_BYTES, _TRIES = 2**28, 5


def link_bytes_per_second(device: torch.device) -> float:
    source = torch.zeros(_BYTES, dtype=torch.uint8).pin_memory()
    target = torch.empty_like(source, device=device)

    def copy_seconds() -> float:
        torch.accelerator.synchronize(device)
        began = time.perf_counter()
        target.copy_(source, non_blocking=True)
        torch.accelerator.synchronize(device)
        return time.perf_counter() - began

    return _BYTES / min(copy_seconds() for _ in range(_TRIES))
