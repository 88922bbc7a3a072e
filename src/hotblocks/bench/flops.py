"""Counts the arithmetic in a step, and measures how fast this machine multiplies matrices."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from hotblocks import _torch
from hotblocks.bench.case import Case
from hotblocks.bench.timing import now

Product = Callable[[], object]
_SIDES = (128, 256, 512, 1024, 2048, 4096)
_LONG_ENOUGH_SECONDS = 0.025  # The next side takes eight times as long.
_SAMPLE_SECONDS = 0.1
_GPU_BURST = 8  # products between waits, which would otherwise be a part of each


def count_flops(step: Callable[[], object]) -> int:
    """Count a step's operations in matrix products, convolutions and attention. A multiply-add counts as two."""
    with FlopCounterMode(display=False) as counter, _UncountedAttention(counter) as attention:
        step()
    return counter.get_total_flops() + attention.flops


class _UncountedAttention(TorchFunctionMode):
    """Counts the attention calls that torch's counter misses. It has formulas for CUDA's kernels, but not a CPU's."""

    def __init__(self, counter: FlopCounterMode) -> None:
        super().__init__()
        self._counter, self.flops = counter, 0

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is not scaled_dot_product_attention:
            return function(*args, **kwargs)
        before = self._counter.get_total_flops()
        output = function(*args, **kwargs)
        if self._counter.get_total_flops() == before:
            key = args[1] if len(args) > 1 else kwargs["key"]
            pairs = output.shape[:-1].numel() * key.shape[-2]
            scores, mixing = 2 * pairs * key.shape[-1], 2 * pairs * output.shape[-1]
            # As torch counts it, the backward pass makes the scores again, and then two products for each of the two.
            self.flops += scores + mixing + (3 * scores + 2 * mixing) * output.requires_grad
        return output


class MatmulRate:
    """Measures the peak rate of matrix products, by the best of torch's libraries on large square matrices."""

    def __init__(self, case: Case) -> None:
        self._device, self._dtype = torch.device(case.device), getattr(torch, case.amp or case.dtype)
        self._sharers = case.ranks if case.device == "cpu" else 1
        self._burst = 1 if case.device == "cpu" else _GPU_BURST
        self._products = [self._sized(_by_torch)]
        if case.device == "cpu" and torch.backends.mkldnn.is_available():
            with suppress(RuntimeError):  # oneDNN lacks some dtypes on some CPUs
                self._products.append(self._sized(_by_onednn))

    def measure(self) -> float:
        """The present rate in FLOP/s, for each rank."""
        return max(flops / self._seconds(product, _SAMPLE_SECONDS) for product, flops in self._products) / self._sharers

    def _sized(self, library: Callable[[torch.Tensor, torch.Tensor], Product]) -> tuple[Product, int]:
        """The smallest square product that takes long enough to time, with its count of operations."""
        for side in _SIDES:
            noise = torch.randn(2, side, side, generator=torch.Generator().manual_seed(0))
            product = library(*noise.to(self._device, self._dtype))
            # A first call also sets the library up.
            if all(self._seconds(product) * self._burst > _LONG_ENOUGH_SECONDS for _ in range(3)):
                break
        return product, 2 * side**3

    def _seconds(self, product: Product, at_least: float = 0.0) -> float:
        began, count = now(self._device), 0
        while True:
            for _ in range(self._burst):
                product()
            count, elapsed = count + self._burst, now(self._device) - began
            if elapsed >= at_least:
                return elapsed / count


def _by_torch(left: torch.Tensor, right: torch.Tensor) -> Product:
    return partial(torch.mm, left, right.T, out=torch.empty_like(left))


def _by_onednn(left: torch.Tensor, right: torch.Tensor) -> Product:
    linear, _ = _torch.onednn_operators()
    return partial(linear, left, right, None, "none", [], "")
