"""cache-dit's offloading flags, as a plan for each component.

Its unit, the bucket, is a leaf module that holds weights: a Linear, a norm. Ours is a block, of dozens of those.
So counts are converted through bytes.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from hotblocks.byte_sizes import parse_size
from hotblocks.errors import HotblocksError
from hotblocks.generation.request import flag

if TYPE_CHECKING:
    from torch import nn

    from hotblocks.memory.plans import Manual

MODES = ("layerwise_offload", "cpu_offload", "sequential_cpu_offload")
MAIN, TEXT = "layerwise_", "layerwise_text_"
_MOST_COPY_STREAMS = 4
_NEED_ASYNC = ("transfer_buckets", "max_copy_streams", "prefetch_limit", "max_inflight_prefetch_bytes")


@dataclass(frozen=True)
class TransferSettings:
    """How one kind of component is offloaded. Each field is the end of a flag's name, with cache-dit's default."""

    async_transfer: bool = False
    transfer_buckets: int = 1
    max_copy_streams: int = _MOST_COPY_STREAMS
    prefetch_limit: bool = False
    max_inflight_prefetch_bytes: int | None = None
    persistent_buckets: int = 0
    persistent_bins: int = 1

    def updated(self, given: dict[str, Any], prefix: str) -> TransferSettings:
        values = {field.name: given[prefix + field.name] for field in fields(self) if prefix + field.name in given}
        if (size := "max_inflight_prefetch_bytes") in values:
            try:
                values[size] = parse_size(values[size], binary=True)
            except HotblocksError as error:
                raise HotblocksError(f"{flag(prefix + size)}: {error}") from None
        return replace(self, **values)

    def manual(self, module: nn.Module) -> Manual:
        from hotblocks.memory.plans import Manual

        leaves = _leaf_bytes(module)
        kept = persistent_leaves(len(leaves), self.persistent_buckets, self.persistent_bins)
        # One flat transfer a block fills the link, so more streams would add nothing but depth.
        ahead = min(self.transfer_buckets, self.max_copy_streams, _MOST_COPY_STREAMS) if self.async_transfer else 0
        if self.prefetch_limit and ahead:
            count = min(4 * self.transfer_buckets, 8)
            window = max((sum(leaves[start : start + count]) for start in range(len(leaves))), default=0)
            ahead = min(ahead, max(window // _largest_block_bytes(module), 1))
        return Manual(
            keep_bytes=sum(leaves[index] for index in kept),
            runs=self.persistent_bins,
            blocks_ahead=ahead,
            most_bytes_ahead=self.max_inflight_prefetch_bytes,
        )


@dataclass(frozen=True)
class Offload:
    """The offloading flags that were given. It serves as the `memory` option."""

    given: dict[str, Any]
    main: TransferSettings
    text: TransferSettings

    @classmethod
    def from_flags(cls, flags: dict[str, Any], *, has_memory: bool) -> Offload | None:
        given = {name: value for name, value in flags.items() if name in MODES or name.startswith(MAIN)}
        if not given:
            return None
        modes = [flag(name) for name in MODES if name in given]
        tuning = [flag(name) for name in given if name not in MODES]
        if has_memory or len(modes) > 1:
            first, second = ("--memory", (modes + tuning)[0]) if has_memory else modes[:2]
            raise HotblocksError(f"{first} and {second} both say where weights live. Leave one out.")
        if tuning and "layerwise_offload" not in given:
            raise HotblocksError(f"{tuning[0]} needs --layerwise-offload. Add it, or use --memory in place of both.")
        main = TransferSettings().updated(given, MAIN)
        return cls(given, main, main.updated(given, TEXT))

    def __call__(self, name: str, module: nn.Module) -> Manual:
        from hotblocks.memory.plans import Manual

        if "cpu_offload" in self.given:
            return Manual(keep_bytes=sys.maxsize)  # all of it, until another component runs
        return (self.text if _is_text_encoder(name) else self.main).manual(module)

    def idle_flags(self, components: Iterable[str]) -> list[str]:
        """A notice for each flag that no component of this pipeline heeds."""
        names, notices = list(components), []
        for name in (name for name in self.given if name not in MODES):
            prefix = TEXT if name.startswith(TEXT) else MAIN
            field = name.removeprefix(prefix)
            readers = [self.main] if prefix == MAIN else []
            if any(map(_is_text_encoder, names)) and (prefix == TEXT or TEXT + field not in self.given):
                readers.append(self.text)
            if not readers:
                notices.append(f"{flag(name)} has no effect: this pipeline has no text encoder.")
            elif field in _NEED_ASYNC and not any(reader.async_transfer for reader in readers):
                notices.append(f"{flag(name)} has no effect without {flag(prefix + 'async_transfer')}.")
            elif field == "persistent_bins" and not any(reader.persistent_buckets for reader in readers):
                notices.append(f"{flag(name)} has no effect without {flag(prefix + 'persistent_buckets')}.")
        return notices


def persistent_leaves(count: int, buckets: int, bins: int) -> list[int]:
    """Which of `count` leaves cache-dit keeps: it cuts them into even ranges, and takes from each front in turn."""
    bins = max(min(bins, buckets, count), 1)
    edges = [count * index // bins for index in range(bins + 1)]
    in_turn = sorted((leaf - start, leaf) for start, end in pairwise(edges) for leaf in range(start, end))
    return sorted(leaf for _, leaf in in_turn[:buckets])


def _is_text_encoder(name: str) -> bool:
    return name.startswith("text_encoder") or name == "vision_language_encoder"


def _bytes(module: nn.Module) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in (*module.parameters(), *module.buffers()))


def _leaf_bytes(module: nn.Module) -> list[int]:
    leaves = (leaf for leaf in module.modules() if leaf is not module and not any(True for _ in leaf.children()))
    return [size for size in map(_bytes, leaves) if size]


def _largest_block_bytes(module: nn.Module) -> int:
    from hotblocks.model.blocks import streamed_blocks

    return max(1, *(_bytes(block.module) for block in streamed_blocks(module)))
