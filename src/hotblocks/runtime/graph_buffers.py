"""The tensors at fixed addresses that CUDA graphs read their inputs from, and write their outputs to."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from hotblocks import _torch
from hotblocks.checksums import SEALS


class Buffer:
    """One such tensor. It can be lent out as a block's result, and is never written while anything holds the loan."""

    def __init__(self, layout: Tensor, device: torch.device) -> None:
        with torch.inference_mode(False):  # a later call may come from outside it
            self.tensor = torch.empty_like(layout, device=device)
        self._lent_outputs: set[int] | None = None  # those of the block that lent it
        self._lent_on: Any = None  # a stream
        self._copy_of: tuple[object, int] | None = None  # a tensor's stamp and offset
        self._readers: set[str] = set()

    def lend(self, lent_outputs: set[int], stream: Any) -> Tensor:
        self._lent_outputs, self._lent_on = lent_outputs, stream
        return self.tensor.data

    def stop_lender(self) -> None:
        """The block that lent it copies its results out from now on."""
        if self._lent_outputs:
            self._lent_outputs.clear()

    def is_held(self) -> bool:
        return self._lent_outputs is not None and _torch.memory_holders(self.tensor) > 1

    def fits(self, layout: Tensor) -> bool:
        own = self.tensor
        return own.shape == layout.shape and own.dtype == layout.dtype and own.stride() == layout.stride()

    def is_lent_as(self, tensor: Tensor) -> bool:
        is_there = _torch.address(tensor) == _torch.address(self.tensor) and not tensor.storage_offset()
        return is_there and self.fits(tensor)

    def has_copy_of(self, tensor: Tensor, reader: str) -> bool:
        """A copy serves each block once. So a new step copies again, even after a write that torch did not see."""
        if self._copy_of is None or reader in self._readers:
            return False
        return self._copy_of == (SEALS.current_stamp(tensor), tensor.storage_offset()) and self.fits(tensor)

    def clear(self, stream: Any) -> None:
        """It is about to be written."""
        if self._lent_on is not None and self._lent_on != stream:
            stream.wait_stream(self._lent_on)  # where the loan's last reader may still be queued
        self._lent_outputs = self._lent_on = self._copy_of = None

    def fill(self, tensor: Tensor, stream: Any, *, for_several: bool) -> None:
        self.clear(stream)
        self.tensor.copy_(tensor)
        if for_several and tensor.is_cuda:
            tensor.record_stream(stream)  # The allocator ignores the caller's own call of this while it is stamped.
        if for_several and (stamp := SEALS.stamp(tensor)):
            self._copy_of, self._readers = (stamp, int(tensor.storage_offset())), set()

    def count_reader(self, reader: str, tensor: Tensor, *, is_last: bool) -> None:
        self._readers.add(reader)
        if is_last and self._copy_of is not None:
            tensor.data_ptr()  # which takes the stamp off the caller's tensor


class Buffers:
    """The buffers of one pool's graphs. Blocks share them, so memory does not grow with depth."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._numbers = device, itertools.count()
        self._live: WeakValueDictionary[int, Buffer] = WeakValueDictionary()

    @property
    def nbytes(self) -> int:
        return sum(buffer.tensor.nbytes for buffer in self._live.values())

    def choose(self, reader: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> list[Buffer]:
        """A distinct one for each input and output: the one that has an input's values already, or else a free one."""
        unused = list(self._live.values())

        def take(suitable: list[Buffer]) -> Buffer | None:
            return unused.pop(unused.index(suitable[0])) if suitable else None

        found = [take([b for b in unused if b.is_lent_as(each) or b.has_copy_of(each, reader)]) for each in inputs]
        return [
            known or take([b for b in unused if b.fits(layout) and not b.is_held()]) or self._add(layout)
            for known, layout in itertools.zip_longest(found, [*inputs, *outputs])
        ]

    def _add(self, layout: Tensor) -> Buffer:
        self._live[next(self._numbers)] = buffer = Buffer(layout, self._device)
        return buffer
