"""Other libraries' offloading, each given as much of the budget as it can use."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from hotblocks.bench.budget.subject import BudgetSubject
from hotblocks.byte_sizes import format_size
from hotblocks.errors import HotblocksError


def spread(sizes: list[int], room: int) -> set[int]:
    """The most evenly spaced places whose sizes fit in `room`. Spacing gives each transfer some work to hide behind."""
    for count in range(len(sizes), 0, -1):
        places = {index * len(sizes) // count for index in range(count)}
        if sum(sizes[place] for place in places) <= room:
            return places
    return set()


def offloaded_blocks(model: nn.Module, budget: int, *, in_flight: int) -> dict[str, nn.Module]:
    """The blocks that cannot stay, when `in_flight` of them at a time must also fit."""
    blocks, total = _blocks(model), _size(model.parameters())
    if total <= budget:
        return {}
    sizes = [_size(block.parameters()) for block in blocks.values()]
    least = min(total, total - sum(sizes) + in_flight * max(sizes, default=0))
    if least > budget:
        raise HotblocksError(f"it needs a budget of at least {format_size(least)}")
    staying = spread(sizes, budget - least)
    return {path: block for place, (path, block) in enumerate(blocks.items()) if place not in staying}


def group_offload(subject: BudgetSubject, folder: Path, compiled: bool) -> nn.Module:
    """Load the model under diffusers' group offloading."""
    from diffusers.hooks import apply_group_offloading

    model, device = subject.load_on_cpu(), torch.device(subject.case.device)
    on_cpu = device.type == "cpu"
    offloaded = offloaded_blocks(model, subject.budget, in_flight=1 if on_cpu else 2)
    _prepare(model, offloaded.values(), device, compiled)
    if not offloaded:
        return model
    # diffusers has no setting that keeps blocks resident, so it is shown only the others.
    stacks = _stacks(model)
    for name, stack in stacks.items():
        model.add_module(name, nn.ModuleList(block for block in stack if block in offloaded.values()))
    settings = {"offload_to_disk_path": str(folder)} if on_cpu else {"use_stream": True, "record_stream": True}
    apply_group_offloading(model, device, offload_type="block_level", num_blocks_per_group=1, **settings)
    for name, stack in stacks.items():
        model.add_module(name, stack)
    return model


def dispatch(subject: BudgetSubject, folder: Path, compiled: bool) -> nn.Module:
    """Load the model under accelerate's `dispatch_model`."""
    from accelerate import dispatch_model
    from accelerate.hooks import remove_hook_from_module

    model, device = subject.load_on_cpu(), torch.device(subject.case.device)
    offloaded = offloaded_blocks(model, subject.budget, in_flight=1)
    _prepare(model, offloaded.values(), device, compiled)
    if not offloaded:
        return model
    weights = {f"{path}.{name}": w for path, block in offloaded.items() for name, w in block.named_parameters()}
    if device.type == "cpu":
        here, away, index = "cpu", "disk", _index_into_checkpoint(weights, subject.files)
    else:
        here, away, index = str(device), "cpu", None
        for weight in weights.values():
            weight.data = weight.data.pin_memory()
    del weights
    loose = [name for name, _ in (*model.named_parameters(recurse=False), *model.named_buffers(recurse=False))]
    staying = [name for name, _ in model.named_children() if name not in _stacks(model)]
    staying += [path for path in _blocks(model) if path not in offloaded]
    dispatch_model(
        model,
        {**dict.fromkeys([*loose, *staying], here), **dict.fromkeys(offloaded, away)},
        main_device=here,
        offload_dir=folder,
        offload_index=index,
        # One hook a block in place of one a layer, so that a compiled block has none inside it.
        preload_module_classes=[type(block).__name__ for block in offloaded.values()] if compiled else None,
    )
    for path in staying:  # With one device, their hooks would only cost time.
        remove_hook_from_module(model.get_submodule(path), recurse=True)
    return model


def layerwise_offload(subject: BudgetSubject, folder: Path, compiled: bool) -> nn.Module:
    """Load the model under cache-dit's layerwise offloading."""
    import cache_dit  # type: ignore[import-not-found, unused-ignore]

    model, device = subject.load_on_cpu(), torch.device(subject.case.device)
    # Its buckets: the leaf modules that hold tensors.
    leaves = [module for module in model.modules() if not any(True for _ in module.children()) and module.state_dict()]
    sizes = [_size(leaf.parameters()) for leaf in leaves]
    ahead = max(subject.budget // 6, max(sizes))
    # Beside the prefetched buckets, one is in use and one is being released.
    least = _size(model.parameters()) - sum(sizes) + ahead + 2 * max(sizes)
    if least > subject.budget:
        raise HotblocksError(f"it needs a budget of at least {format_size(least)}")
    persistent = len(spread(sizes, subject.budget - least))
    _prepare(model, leaves, device, compiled=False)
    cache_dit.layerwise_offload(
        model,
        onload_device=device,
        async_transfer=device.type == "cuda",
        transfer_buckets=4,
        max_inflight_prefetch_bytes=ahead,
        persistent_buckets=persistent,
        persistent_bins=max(persistent, 1),  # a bin each, which places them as `spread` does
    )
    if compiled:
        _compile_blocks(model)
    return model


def _prepare(model: nn.Module, offloaded: Iterable[nn.Module], device: torch.device, compiled: bool) -> None:
    """Make resident every tensor outside `offloaded`. On a CPU that takes a copy, or it would be a page of the file."""
    away = {tensor for module in offloaded for tensor in (*module.parameters(), *module.buffers())}
    for tensor in {*model.parameters(), *model.buffers()} - away:
        tensor.data = tensor.data.to(device, copy=True)
    if compiled:
        _compile_blocks(model)


def _compile_blocks(model: nn.Module) -> None:
    # Offload hooks wrap an instance's `forward`. Those added later are thus outside the graph, and do not break it.
    for block in _blocks(model).values():
        block.forward = torch.compile(block.forward, dynamic=False)


def _index_into_checkpoint(weights: dict[str, Any], files: list[str]) -> dict[str, Any] | None:
    """Tell accelerate where each weight is in the checkpoint's files.

    None if loading renamed or converted a weight. accelerate then writes files of its own.
    """
    from safetensors.torch import load_file

    index = {
        name: {"safetensors_file": file, "weight_name": name}
        for file in files
        for name, stored in load_file(file).items()
        if name in weights and stored.dtype == weights[name].dtype
    }
    return index if len(index) == len(weights) else None


def _stacks(model: nn.Module) -> dict[str, nn.ModuleList]:
    return {name: child for name, child in model.named_children() if isinstance(child, nn.ModuleList)}


def _blocks(model: nn.Module) -> dict[str, nn.Module]:
    """Blocks as diffusers' offloading understands them."""
    return {f"{name}.{place}": block for name, stack in _stacks(model).items() for place, block in enumerate(stack)}


def _size(tensors: Iterable[torch.Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)
