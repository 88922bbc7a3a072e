"""Which GPU is a rank's."""

from __future__ import annotations

import os

import torch

from hotblocks import launch
from hotblocks.errors import HotblocksError


def own_device(device: torch.device, *, was_named: bool) -> torch.device:
    """This rank's device of that kind, which becomes its current one. `was_named` if the user chose the index."""
    if device.type == "cpu":
        return device
    if device.type != "cuda":
        raise HotblocksError(f"`parallel` runs on CUDA devices and on CPUs, not on {device.type}. Use device cpu.")
    index, count = launch.local_rank(), torch.cuda.device_count()
    if index is None or os.environ.get("LOCAL_WORLD_SIZE") == "1":  # Its launcher leaves the choice to the program.
        index = device.index
    if index >= count:
        raise HotblocksError(
            f"Each rank needs a GPU of its own, and this machine has {count}. Use --nproc-per-node {count}."
        )
    if was_named and device.index != index:
        raise HotblocksError(
            f"With `parallel` each rank has its own GPU, so the device cannot be {device} here. Use cuda, and choose "
            "the GPUs with CUDA_VISIBLE_DEVICES."
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def list_own_gpu_first() -> None:
    """Makes this rank's GPU cuda:0. Generated code holds its GPU's index, so only then can ranks share a graph.

    Call it before CUDA starts, which counting GPUs does not do. The other GPUs stay visible, for direct transfers.
    """
    index, count = launch.local_rank(), torch.cuda.device_count()
    if index and index < count and not torch.cuda.is_initialized():
        listed = os.environ.get("CUDA_VISIBLE_DEVICES")
        gpus = listed.split(",")[:count] if listed else list(map(str, range(count)))
        os.environ.update(CUDA_VISIBLE_DEVICES=",".join(gpus[index:] + gpus[:index]), LOCAL_RANK="0")
