"""One eager run before a block is compiled. It exposes side effects, and gives the graph an answer to match."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from hotblocks._torch import pytree
from hotblocks.compiler.block import Block
from hotblocks.compiler.call import Call, as_real
from hotblocks.compiler.graph import Graph
from hotblocks.compiler.provenance import why_not_as_installed
from hotblocks.compiler.tracing import Traceable
from hotblocks.errors import CannotCompileError, NeedsCaptureError

# Relative RMS differences that rounding does not explain. They catch wrong code; accuracy is the tests' job.
_GROSS_ERROR_HALF = 0.1
_GROSS_ERROR_TF32 = 1e-2
_GROSS_ERROR_FLOAT = 1e-3


class Rehearsal:
    """Of a graph from Dynamo, whose side effects are Dynamo's business. It runs only to check the compiled graph."""

    def __init__(self, block: Traceable, call: Call, device: torch.device) -> None:
        self._block, self._call, self._device = block, call, device
        self.happened = False
        self.result: Any = None

    def check_purity(self) -> None:
        """Raises if the block may not be traced as a pure function."""

    def _run(self) -> Any:
        return self._block.compute(self._block.weights(), self._call.args, self._call.kwargs)

    def check_answer(self, graph: Graph, call: Call) -> None:
        if not self.happened:
            self.result, self.happened = self._run(), True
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


class BlockRehearsal(Rehearsal):
    """Of a block of library code. It runs before tracing. If the block does not compile, `result` answers."""

    _block: Block

    def check_purity(self) -> None:
        """The block's own errors pass through as they are."""
        before = self._block
        if edited := why_not_as_installed(before.code.files):
            raise NeedsCaptureError(f"code that may have been edited ({edited})")
        weights = before.weights()
        if not self.happened:
            self.result, self.happened = self._run(), True
        if self._call.was_rearranged():
            raise CannotCompileError("it writes into a list or dict that it was given, so it is no pure function")
        after = Block(before.module, before.substitutes) if before.current_weights() is None else before
        same_tensors = list(map(id, after.weights())) == list(map(id, weights))
        if (after.key, after.code.digest) != (before.key, before.code.digest) or not same_tensors:
            raise NeedsCaptureError("code that changes its own attributes or a global")

    def _run(self) -> Any:
        module = self._block.module
        return type(module).forward(module, *self._call.args, **self._call.kwargs)
