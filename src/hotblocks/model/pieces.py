"""The pieces of a model whose weights move together: its blocks, and the layers round them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from torch import nn

from hotblocks.model.regions import Region, find_regions, is_autoencoder, is_convolutional, is_stack


@dataclass(frozen=True)
class Piece:
    path: str
    module: nn.Module
    is_block: bool


def find_pieces(model: nn.Module) -> list[Piece]:
    """In the order of definition. No piece holds another. Parameters of the modules above them are in none."""
    regions = set() if is_autoencoder(model) else {region.module for region in find_regions(model)} - {model}
    pieces = {piece.module: piece for piece in _cut(model, "", regions)}
    inner = {layer for module in pieces for layer in module.modules() if layer is not module}
    return [piece for module, piece in pieces.items() if module not in inner] or [Piece("", model, is_block=True)]


def needs_cutting(model: nn.Module) -> bool:
    """A graph needs all of its weights at once, so a model that is compiled whole, or in halves, cannot stream."""
    return is_autoencoder(model) or not find_regions(model)[0].path


def streamed_regions(model: nn.Module) -> list[Region]:
    if not needs_cutting(model):
        return find_regions(model)
    pieces = find_pieces(model)
    blocks = [piece for piece in pieces if piece.is_block] or pieces
    return [Region(piece.path, piece.module, not is_convolutional(piece.module)) for piece in blocks]


def _cut(parent: nn.Module, prefix: str, regions: set[nn.Module]) -> Iterator[Piece]:
    for name, child in parent.named_children():
        if next(child.parameters(), None) is None:
            continue
        is_container = type(child).forward is nn.Module.forward
        if child not in regions and (is_container or any(m in regions or is_stack(m) for m in child.modules())):
            yield from _cut(child, f"{prefix}{name}.", regions)
        else:
            yield Piece(prefix + name, child, is_block=child in regions or is_stack(parent))
