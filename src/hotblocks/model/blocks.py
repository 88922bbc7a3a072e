"""Divides a model into blocks, which are compiled, and into units, whose weights are streamed."""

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
class Block:
    """A module that is compiled as one graph: a transformer's repeated block, a whole UNet, or half of a VAE."""

    path: str  # within the model; empty for the model itself
    module: nn.Module
    symbolic: bool  # Symbolic sizes cost convolutions their fast memory layout, so those get one graph a shape.


@dataclass(frozen=True)
class Unit:
    """A module whose weights move to the device together: a block, or a layer between blocks."""

    path: str
    module: nn.Module
    is_block: bool


def is_autoencoder(model: nn.Module) -> bool:
    return callable(getattr(model, "decode", None))


def find_blocks(model: nn.Module) -> list[Block]:
    """The blocks of a model whose weights all stay on the device."""
    if is_autoencoder(model):
        # It is entered by `encode` and `decode`, which tile and slice round these two.
        halves = [(name, half) for name, half in model.named_children() if name in ("encoder", "decoder")]
        if halves:
            return [Block(name, half, not is_convolutional(half)) for name, half in halves]
    if is_convolutional(model) and not _is_one_block_repeated(model):
        return [Block("", model, symbolic=False)]
    blocks = list(_declared_blocks(model, getattr(model, "_repeated_blocks", None) or ()))
    if not blocks:
        blocks = [block for member in _stacked_blocks(model) for block in _blocks_within(member)]
    if not blocks:
        return [Block("", model, symbolic=True)]
    paths = {module: path for path, module in model.named_modules()}
    return [Block(paths[block], block, symbolic=True) for block in dict.fromkeys(blocks)]


def find_units(model: nn.Module) -> list[Unit]:
    """A model's units, in the order of definition. No unit holds another, and a parameter above them all is in none."""
    blocks = set() if is_autoencoder(model) else {block.module for block in find_blocks(model)} - {model}
    units = {unit.module: unit for unit in _cut(model, "", blocks)}
    inner = {layer for module in units for layer in module.modules() if layer is not module}
    return [unit for module, unit in units.items() if module not in inner] or [Unit("", model, is_block=True)]


def needs_cutting(model: nn.Module) -> bool:
    """Whether a model must be cut into smaller blocks to stream, since a graph needs all its weights at once."""
    return is_autoencoder(model) or not find_blocks(model)[0].path


def streamed_blocks(model: nn.Module) -> list[Block]:
    """The blocks of a model that streams. A UNet or a VAE is cut into its resnets and attention layers."""
    if not needs_cutting(model):
        return find_blocks(model)
    units = find_units(model)
    blocks = [unit for unit in units if unit.is_block] or units
    return [Block(unit.path, unit.module, not is_convolutional(unit.module)) for unit in blocks]


def count_weights(modules: Iterable[nn.Module]) -> int:
    return sum(parameter.numel() for module in modules for parameter in module.parameters())


def is_convolutional(model: nn.Module) -> bool:
    return _convolutional_share(model) > _CONVOLUTIONAL_SHARE


def _is_one_block_repeated(model: nn.Module) -> bool:
    """Whether a model with convolutions is a transformer. A UNet's blocks differ from level to level."""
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
    """A stack's member itself or, if it is a whole transformer such as one of several ControlNets, its blocks."""
    is_transformer = hasattr(type(member), "save_pretrained") and not is_convolutional(member)
    return [block.module for block in find_blocks(member)] if is_transformer else [member]


def is_stack(module: nn.Module) -> bool:
    """Whether a module is a list of blocks, mostly of one class. Each must be callable, with layers of its own."""
    members = list(module.children())
    if not isinstance(module, nn.ModuleList | nn.Sequential) or not members:
        return False
    if not all(type(member).forward is not nn.Module.forward and _has_layers(member) for member in members):
        return False
    return 2 * max(Counter(map(type, members)).values()) >= len(members)


def _has_layers(module: nn.Module) -> bool:
    # An adapter makes a single layer look composite, but it keeps that layer's `weight`.
    return count_weights(module.children()) > 0 and not hasattr(module, "weight")


def _cut(parent: nn.Module, prefix: str, blocks: set[nn.Module]) -> Iterator[Unit]:
    for name, child in parent.named_children():
        if next(child.parameters(), None) is None:
            continue
        is_container = type(child).forward is nn.Module.forward
        if child not in blocks and (is_container or any(m in blocks or is_stack(m) for m in child.modules())):
            yield from _cut(child, f"{prefix}{name}.", blocks)
        else:
            yield Unit(prefix + name, child, is_block=child in blocks or is_stack(parent))
