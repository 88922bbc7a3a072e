"""One eager run before a block is compiled. It exposes side effects, and gives the graph an answer to match."""

from __future__ import annotations

import torch
from torch import Tensor

from hotblocks._torch import pytree
from hotblocks.compiler.block import Block
from hotblocks.compiler.call import Call, as_real
from hotblocks.compiler.graph import Graph
from hotblocks.errors import CannotCompileError

# Relative RMS differences that rounding does not explain. They catch wrong code; accuracy is the tests' job.
_GROSS_ERROR_HALF = 0.1
_GROSS_ERROR_TF32 = 1e-2
_GROSS_ERROR_FLOAT = 1e-3


class Rehearsal:
    def __init__(self, block: Block, call: Call, device: torch.device) -> None:
        self._block, self._call, self._device = block, call, device
        self.happened = False

    def run(self) -> None:
        """The block's own errors pass through as they are. Should it not compile, `result` answers the call."""
        if not self.happened:
            module = self._block.module
            self._random_state = _random_state(self._device)
            self._weights = self._block.weights()
            self.result = type(module).forward(module, *self._call.args, **self._call.kwargs)
            self.happened = True

    def check_purity(self) -> None:
        if not all(map(torch.equal, self._random_state, _random_state(self._device))):
            raise CannotCompileError("it draws random numbers, as dropout does in training mode. Call .eval()")
        if self._call.was_rearranged():
            raise CannotCompileError("it writes into a list or dict that it was given, so it is no pure function")
        before = self._block
        after = Block(before.module, before.substitutes) if before.current_weights() is None else before
        same_tensors = list(map(id, after.weights())) == list(map(id, self._weights))
        if (after.key, after.code.digest) != (before.key, before.code.digest) or not same_tensors:
            raise CannotCompileError("it changes its own attributes or a global, so it is no pure function")

    def check_answer(self, graph: Graph, call: Call) -> None:
        weights = self._block.weights()
        outputs = graph.run([*map(as_real, weights), *call.inputs()])
        expected = [leaf for leaf in pytree.tree_leaves(self.result) if isinstance(leaf, Tensor)]
        if [(got.shape, got.dtype) for got in outputs] != [(want.shape, want.dtype) for want in expected]:
            raise CannotCompileError("its graph returned other shapes or dtypes than the block itself")
        limit = _GROSS_ERROR_FLOAT if self._device.type == "cpu" else _GROSS_ERROR_TF32
        in_half = any(tensor.dtype in (torch.float16, torch.bfloat16) for tensor in (*weights, *expected))
        if in_half or torch.is_autocast_enabled(self._device.type):
            limit = _GROSS_ERROR_HALF
        for got, want in zip(outputs, expected, strict=True):
            finite = as_real(want).isfinite()
            wanted = as_real(want).float().where(finite, 0)
            difference = (as_real(got).float().where(finite, 0) - wanted).norm()
            if not difference <= limit * wanted.norm() + 1e-6:
                raise CannotCompileError("its compiled graph gave another answer than the block itself")


def _random_state(device: torch.device) -> list[Tensor]:
    on_device = [] if device.type == "cpu" else [torch.get_device_module(device).get_rng_state(device)]
    return [torch.get_rng_state(), *on_device]
