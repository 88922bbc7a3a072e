"""How this process was started, as its environment tells. It imports no torch."""

from __future__ import annotations

import os
import sys

from hotblocks.errors import HotblocksError

DEFAULT_TIMEOUT = 300.0
_SHORTEST_TIMEOUT, _LONGEST_TIMEOUT = 2, 86_400


def world_size() -> int | None:
    """How many ranks there are, or None if this process is not a rank."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_world_size()
    is_rank = all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"))
    return _number("WORLD_SIZE") if is_rank else None


def has_others() -> bool:
    return (world_size() or 1) > 1


def local_rank() -> int | None:
    return _number("LOCAL_RANK") if "LOCAL_RANK" in os.environ else None


def check_is_rank(parallel: str) -> None:
    if world_size() is None:
        raise HotblocksError(
            f'parallel="{parallel}" needs a process for each device, and torchrun did not start this one. Use '
            "`torchrun --nproc-per-node 2 -m hotblocks generate ...`, or the same with your script, or leave it out."
        )


def timeout() -> float:
    """For how many seconds a rank may give no sign of life."""
    text = os.environ.get("HOTBLOCKS_RANK_TIMEOUT") or str(DEFAULT_TIMEOUT)
    try:
        if _SHORTEST_TIMEOUT <= float(text) <= _LONGEST_TIMEOUT:
            return float(text)
    except ValueError:
        pass
    raise HotblocksError(
        f"HOTBLOCKS_RANK_TIMEOUT cannot be {text[:40]!r}. Give seconds, from {_SHORTEST_TIMEOUT} to {_LONGEST_TIMEOUT}."
    )


def _number(name: str) -> int:
    if not os.environ[name].strip().isdecimal():
        raise HotblocksError(f"{name} cannot be {os.environ[name][:40]!r}. Unset it, and let torchrun set it.")
    return int(os.environ[name])
