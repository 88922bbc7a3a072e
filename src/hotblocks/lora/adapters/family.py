"""Pads the adapters of all blocks of a class to the same layers and rank, so that they share one graph."""

from __future__ import annotations

import functools
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from hotblocks import _torch
from hotblocks.checksums import SEALS
from hotblocks.lora.adapters.padded import Padded, empty_factors
from hotblocks.lora.adapters.reading import BlockAdapters
from hotblocks.memory.capacity import free_and_total

SMALLEST_RANK = 32
# A block gets a workspace of its own only while this share of the device is free.
_LEAST_FREE_SHARE = 0.2
_NOTHING_TO_FILL = nullcontext()


@dataclass(frozen=True)
class Padding:
    """The layers, rank and dtype that a class of blocks has room for."""

    paths: frozenset[str]
    rank: int
    dtype: torch.dtype

    def holds(self, other: Padding) -> bool:
        return other.paths <= self.paths and other.rank <= self.rank and other.dtype == self.dtype


class Workspace:
    """Padded factors: those of whichever block is running, or one block's own, which are copied only after a change."""

    def __init__(self, layers: dict[str, Any], padding: Padding, device: torch.device, *, is_shared: bool) -> None:
        self.factors = {
            path: empty_factors(layer, padding.rank, padding.dtype, device) for path, layer in layers.items()
        }
        self.tensors = [tensor for factors in self.factors.values() for tensor in factors]
        self.is_shared = is_shared
        self.filled_as: Hashable = None
        self.filled_from: list[Any] | None = None
        self._device, self._lock = device, threading.RLock()
        self._last_stream: torch.Stream | None = None

    @contextmanager
    def taken(self) -> Iterator[None]:
        with self._lock:
            if self._device.type in ("cuda", "xpu"):
                stream = torch.accelerator.current_stream(self._device)
                if self._last_stream is not None and self._last_stream != stream:
                    stream.wait_stream(self._last_stream)
                self._last_stream = stream
            yield


class Adaptation:
    """How one block is traced in place of peft's layers, for as long as `changed` is false."""

    def __init__(
        self, reading: BlockAdapters, workspace: Workspace | None = None, witness: BlockAdapters | None = None
    ) -> None:
        """A block with no adapter of its own is padded because of another block, its `witness`."""
        self._reading, self._workspace, self._witness = reading, workspace, witness
        self.substitutes: dict[str, nn.Module] = {path: reading.layers[path] for path in reading.wrapped}
        self._terms = [term for terms in reading.terms.values() for term in terms]
        self._factor_parts: list[Tensor] = []
        self._scale_parts: list[Tensor] = []
        for path, (down, up, scale) in workspace.factors.items() if workspace else ():
            self.substitutes[path] = Padded(reading.layers[path], down, up, scale)
        for path, terms in reading.terms.items() if workspace else ():
            down, up, scale = workspace.factors[path]  # type: ignore[union-attr]
            start = 0
            for term in terms:
                columns = slice(start, start := start + term.rank)
                self._factor_parts += [down[columns], up[:, columns]]
                self._scale_parts.append(scale[columns])
        self._ranks = tuple((path, term.rank) for path, terms in reading.terms.items() for term in terms)

    def changed(self) -> bool:
        return self._reading.state.changed() or (self._witness is not None and self._witness.changed())

    def factors(self) -> list[Tensor]:
        return [layer.weight for term in self._terms for layer in (term.down, term.up)]  # type: ignore[misc]

    def filled(self) -> AbstractContextManager[None]:
        return _NOTHING_TO_FILL if self._workspace is None else self._filled(self._workspace)

    @contextmanager
    def _filled(self, workspace: Workspace) -> Iterator[None]:
        scales = tuple(term.scaling[term.name] for term in self._terms)
        with workspace.taken():
            with torch.no_grad():
                if workspace.filled_as != (self._ranks, scales):
                    workspace.filled_as = workspace.filled_from = None
                    _torch.zero_all(workspace.tensors)
                    for part, scale in zip(self._scale_parts, scales, strict=True):
                        part.fill_(scale)
                    workspace.filled_as = (self._ranks, scales)
                factors = self.factors()
                if factors and not (workspace.filled_from and workspace.filled_from == _identities(factors)):
                    workspace.filled_from = None
                    _torch.copy_all(self._factor_parts, factors)
                    if not workspace.is_shared and all(map(_can_vouch_for, factors)):
                        workspace.filled_from = _identities(factors)
            yield


def _can_vouch_for(factor: Tensor) -> bool:
    """Whether torch will see the next write. A numpy array, or an optimizer step in a CUDA graph, could hide it."""
    return factor.grad is None and _torch.memory_holders(factor) == 1 and SEALS.stamp(factor) is not None


def _identities(factors: list[Tensor]) -> list[Any]:
    return [(SEALS.current_stamp(each), each.storage_offset(), each.stride(), each.grad is None) for each in factors]


class Families:
    """Keeps one model's blocks by class, with each class's padding and workspaces."""

    def __init__(self) -> None:
        self._readings: dict[type, dict[nn.Module, BlockAdapters | None]] = defaultdict(dict)
        self._paddings: dict[type, list[Padding]] = defaultdict(list)
        self._workspaces: dict[type, tuple[Padding, dict[tuple[nn.Module | None, Hashable], Workspace]]] = {}
        self._lock = threading.Lock()

    def add(self, block: nn.Module) -> None:
        self._readings[type(block)][block] = None

    def clear(self) -> None:
        self._readings.clear()
        self._workspaces.clear()

    def adapt(self, block: nn.Module, may_have_its_own: Callable[[nn.Module], bool]) -> Adaptation:
        kind = type(block)
        with self._lock:
            known = self._readings[kind]
            known.setdefault(block, None)
            readings = {
                other: old if old and not old.changed() else BlockAdapters(other) for other, old in known.items()
            }
            known.update(readings)
            own, adapted = readings[block], [reading for reading in readings.values() if reading.terms]
            if not adapted:
                self._workspaces.pop(kind, None)
                return Adaptation(own)
            padding = self._padding_for(kind, adapted)
            layers = {path: layer for path, layer in own.layers.items() if path in padding.paths}
            has_its_own = bool(own.terms) and may_have_its_own(block)
            workspace = self._workspace(block, padding, layers, has_its_own) if layers else None
            return Adaptation(own, workspace, None if own.terms else adapted[0])

    def _padding_for(self, kind: type, adapted: list[BlockAdapters]) -> Padding:
        """The smallest earlier padding that will do, since its graph exists, or else a new one that covers them too."""
        layers = [terms for reading in adapted for terms in reading.terms.values()]
        rank = max(sum(term.rank for term in terms) for terms in layers)
        dtype = functools.reduce(torch.promote_types, {term.down.weight.dtype for terms in layers for term in terms})  # type: ignore[arg-type]
        paths = frozenset(path for reading in adapted for path in reading.terms)
        needed = Padding(paths, max(SMALLEST_RANK, 1 << (rank - 1).bit_length()), dtype)  # type: ignore[arg-type]
        paddings = self._paddings[kind]
        if not any(padding.holds(needed) for padding in paddings):
            paddings.append(Padding(paths.union(*(padding.paths for padding in paddings)), needed.rank, needed.dtype))
        return min(
            (padding for padding in paddings if padding.holds(needed)),
            key=lambda padding: padding.rank * len(padding.paths),
        )

    def _workspace(self, block: nn.Module, padding: Padding, layers: dict[str, Any], has_its_own: bool) -> Workspace:
        kind = type(block)
        if kind not in self._workspaces or self._workspaces[kind][0] != padding:
            self._workspaces[kind] = (padding, {})
        device = next(iter(layers.values())).weight.device
        workspaces = self._workspaces[kind][1]
        key = (device, *((path, layer.weight.shape) for path, layer in layers.items()))
        for moved in [old for old in workspaces if old[0] is block and old[1] != key]:
            del workspaces[moved]
        owner = block if has_its_own else None
        if owner is not None and (owner, key) not in workspaces:
            free, total = free_and_total(device)
            owner = owner if free > _LEAST_FREE_SHARE * total else None
        if (owner, key) not in workspaces:
            workspaces[owner, key] = Workspace(layers, padding, device, is_shared=owner is None)
        return workspaces[owner, key]
