"""Models that torch.distributed has wrapped or sharded for training."""

from __future__ import annotations

import sys

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from hotblocks import _torch


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside torch.compile's and DDP's wrappers."""
    model = _torch.unwrap_compiled(model)
    return _torch.unwrap_compiled(model.module) if isinstance(model, DistributedDataParallel) else model


def is_sharded(module: nn.Module) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")  # slow to import
    return fsdp is not None and isinstance(module, fsdp.FSDPModule)


def is_distributed(model: nn.Module) -> bool:
    return any(isinstance(module, DistributedDataParallel) or is_sharded(module) for module in model.modules())
