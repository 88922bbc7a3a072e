"""Which modules of a model are regions: the pieces that are each compiled as one graph."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from torch import nn

# UNets hold 13% (SDXL) to 90% of their weights in sliding convolutions; transformers hold almost none.
_CONVOLUTIONAL_SHARE = 0.05
_REPEATED_SHARE = 0.6


@dataclass(frozen=True)
class Region:
    path: str  # within the model; empty for the model itself
    module: nn.Module
    symbolic: bool  # Symbolic sizes cost convolutions their fast memory layout, so those get one graph a shape.


def is_autoencoder(model: nn.Module) -> bool:
    return callable(getattr(model, "decode", None))


def find_regions(model: nn.Module) -> list[Region]:
    if is_autoencoder(model):
        # It is entered by `encode` and `decode`, which tile and slice round these two.
        halves = [(name, half) for name, half in model.named_children() if name in ("encoder", "decoder")]
        if halves:
            return [Region(name, half, not is_convolutional(half)) for name, half in halves]
    if is_convolutional(model) and not _is_one_block_repeated(model):
        return [Region("", model, symbolic=False)]
    blocks = list(_declared_blocks(model, getattr(model, "_repeated_blocks", None) or ()))
    if not blocks:
        blocks = [block for member in _stacked_blocks(model) for block in _blocks_within(member)]
    if not blocks:
        return [Region("", model, symbolic=True)]
    paths = {module: path for path, module in model.named_modules()}
    return [Region(paths[block], block, symbolic=True) for block in dict.fromkeys(blocks)]


def count_weights(modules: Iterable[nn.Module]) -> int:
    return sum(parameter.numel() for module in modules for parameter in module.parameters())


def is_convolutional(model: nn.Module) -> bool:
    return _convolutional_share(model) > _CONVOLUTIONAL_SHARE


def _is_one_block_repeated(model: nn.Module) -> bool:
    """A transformer may have a convolution in each block. A UNet's blocks differ from level to level."""
    kinds = Counter((type(block), count_weights([block])) for block in _stacked_blocks(model))
    repeated = max((size * count for (_, size), count in kinds.items() if count > 1), default=0)
    return repeated > _REPEATED_SHARE * count_weights([model]) and _convolutional_share(model) < 0.5


def _convolutional_share(model: nn.Module) -> float:
    sliding = (
        module
        for module in model.modules()
        if isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d)
        and module.groups == 1
        and math.prod(module.kernel_size) > math.prod(module.stride)  # which a patch embedding is not
    )
    return count_weights(sliding) / max(count_weights([model]), 1)


def _declared_blocks(parent: nn.Module, class_names: Iterable[str]) -> Iterator[nn.Module]:
    for child in parent.children():
        if type(child).__name__ in class_names:
            yield child
        else:
            yield from _declared_blocks(child, class_names)


def _stacked_blocks(parent: nn.Module) -> Iterator[nn.Module]:
    if is_stack(parent):
        yield from parent.children()
    else:
        for child in parent.children():
            yield from _stacked_blocks(child)


def _blocks_within(member: nn.Module) -> list[nn.Module]:
    """A list may hold whole transformers, as that of several ControlNets does."""
    is_transformer = hasattr(type(member), "save_pretrained") and not is_convolutional(member)
    return [region.module for region in find_regions(member)] if is_transformer else [member]


def is_stack(module: nn.Module) -> bool:
    """A list of blocks, mostly of one class. A block has layers of its own, and can be called."""
    members = list(module.children())
    if not isinstance(module, nn.ModuleList | nn.Sequential) or not members:
        return False
    if not all(type(member).forward is not nn.Module.forward and _has_layers(member) for member in members):
        return False
    return 2 * max(Counter(map(type, members)).values()) >= len(members)


def _has_layers(module: nn.Module) -> bool:
    # An adapter makes a single layer look composite, but it keeps that layer's `weight`.
    return count_weights(module.children()) > 0 and not hasattr(module, "weight")
