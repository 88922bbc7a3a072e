"""Estimates the memory that the peers need, before any of them starts."""

from __future__ import annotations

import gc
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

import torch

from hotblocks.bench.case import Case
from hotblocks.bench.peers import PEERS
from hotblocks.bench.step import Step
from hotblocks.bench.workloads import WORKLOADS
from hotblocks.errors import HotblocksError
from hotblocks.memory.capacity import free_and_total
from hotblocks.model.blocks import count_weights

GIB = 2**30
# An allowance for each worker: imports or a GPU context, and modest activations.
CPU_WORKER_BYTES, GPU_WORKER_BYTES = 3 * GIB // 4, 2 * GIB


def free_bytes(device: str) -> int:
    return free_and_total(torch.device(device))[0]


def release_memory(device: str) -> None:
    gc.collect()
    if hasattr(backend := torch.get_device_module(device), "empty_cache"):
        backend.empty_cache()


def split_into_batches(model: torch.nn.Module, case: Case, peers: list[str], free: int) -> list[list[str]]:
    """Split the peers into batches that each fit in `free` bytes.

    A peer that does not fit alone still gets a batch, which `require_room` refuses.
    """
    batches = [peers[:1]]
    for name in peers[1:]:
        if _bytes_needed(model, case, [*batches[-1], name]) > free:
            batches.append([])
        batches[-1].append(name)
    return batches


def require_room(model: torch.nn.Module, case: Case, peers: list[str], free: int, step: Step | None = None) -> None:
    """Raise if the peers do not fit in `free` bytes together, and say which setting would make them fit."""
    needed = _bytes_needed(model, case, peers, step)
    if needed <= free:
        return
    fix = "Use fewer --peers, or a smaller model or --dtype."
    if workload := WORKLOADS.get(case.model):
        one, two = (_bytes_needed(workload.skeleton(replace(case, layers=n)), case, peers, step) for n in (1, 2))
        if one <= free and two > one:
            fix = f"Use --layers {1 + (free - one) // (two - one)}, or fewer --peers."
        else:
            fix = "Even one layer is too much: use fewer --peers, or a smaller --model-width."
    if case.training:
        fix += " A smaller --batch, --height or --width needs less too."
    in_ranks = f" in {case.ranks} ranks" if case.ranks > 1 and case.device == "cpu" else ""
    raise HotblocksError(
        f"{case.model} needs about {needed / GIB:.1f} GiB to hold {', '.join(peers)} at once{in_ranks}, "
        f"and {case.device} has {free / GIB:.1f} GiB free. {fix}"
    )


def _bytes_needed(model: torch.nn.Module, case: Case, peers: list[str], step: Step | None = None) -> int:
    weights = count_weights([model]) * getattr(torch, case.dtype).itemsize
    allowance = CPU_WORKER_BYTES if case.device == "cpu" else GPU_WORKER_BYTES
    each = allowance + weights // 2 * bool(case.amp)  # autocast's copy
    if case.training:
        if step is None and (workload := WORKLOADS.get(case.model)):
            step = workload.step(replace(case, device="meta"))
        each += weights + _activation_bytes(model, step, case)
    elif case.ddp:
        each += weights  # DDP makes its buckets whether or not they are used.
    copies = sum(PEERS[name].copies + PEERS[name].freezes(case) for name in peers)
    return (each * len(peers) + weights * copies) * (case.ranks if case.device == "cpu" else 1)


def _activation_bytes(model: torch.nn.Module, step: Step | None, case: Case) -> int:
    """Estimate what the backward pass keeps, as the outputs of all layers, counted on the meta device."""
    if step is None:
        return 0
    counts: list[int] = []

    def count(_: torch.nn.Module, __: Any, output: Any) -> None:
        counts.append(output.numel() if isinstance(output, torch.Tensor) else 0)

    # A model that reads a tensor's values stops there, and what it had reached is all that is counted.
    with ExitStack() as hooks, suppress(RuntimeError):
        for layer in model.modules():
            if not any(layer.children()):
                hooks.enter_context(layer.register_forward_hook(count))
        step.run_on_meta(model)
    return sum(counts) * getattr(torch, case.amp or case.dtype).itemsize
