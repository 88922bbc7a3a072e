"""`python -m hotblocks.bench.overhead`: what hotblocks itself adds to one call of a block.

The models are diffusers' own classes, but narrow: the cost grows with the number of layers, not with their size.
"""

from __future__ import annotations

import os
import statistics
import tempfile
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any, NamedTuple

import diffusers
import torch
from torch import Tensor, nn

from hotblocks import api
from hotblocks.bench.step import Step
from hotblocks.model.chain import executor_of, own_forward
from hotblocks.runtime.executor import BlockExecutor

_TRANSFORMER: dict[str, Any] = {
    "in_channels": 16,
    "num_layers": 2,
    "attention_head_dim": 16,
    "num_attention_heads": 2,
    "joint_attention_dim": 32,
    "axes_dims_rope": (4, 6, 6),
}


class BlockSubject(NamedTuple):
    """A model, the block of it to time, and a step that calls that block."""

    model: nn.Module
    block: nn.Module
    step: Step


class CallCost(NamedTuple):
    """The median time of one call of a block, in microseconds."""

    alone: float  # with the graph's outputs at hand, so that the checks find their data in the CPU's caches
    with_graph: float  # with the graph run at each call, and its time taken out
    eager: float  # the block's own code, which at this width is nearly all Python and dispatch


def flux() -> BlockSubject:
    model: Any = diffusers.FluxTransformer2DModel(num_single_layers=0, pooled_projection_dim=32, **_TRANSFORMER)
    args = torch.randn(1, 16, 16), torch.randn(1, 8, 32), torch.randn(1, 32), torch.ones(1)
    positions = {"img_ids": torch.zeros(16, 3), "txt_ids": torch.zeros(8, 3)}
    return BlockSubject(model, model.transformer_blocks[0], Step(args, positions))


def qwen() -> BlockSubject:
    model: Any = diffusers.QwenImageTransformer2DModel(out_channels=4, **_TRANSFORMER)
    args = torch.randn(1, 16, 16), torch.randn(1, 8, 32)
    rest = {"timestep": torch.ones(1), "img_shapes": [[(1, 4, 4)]]}
    return BlockSubject(model, model.transformer_blocks[0], Step(args, rest))


def ddpm() -> BlockSubject:
    """A narrow UNet with the layers of google/ddpm-cifar10-32."""
    model: Any = diffusers.UNet2DModel(
        block_out_channels=(32, 64, 64, 64),
        down_block_types=("DownBlock2D", "AttnDownBlock2D", "DownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D", "AttnUpBlock2D", "UpBlock2D"),
        attention_head_dim=None,
        downsample_padding=0,
    )
    return BlockSubject(model, model, Step((torch.randn(1, 3, 16, 16), torch.tensor(500)), {}))


SUBJECTS = {"FLUX block": flux, "Qwen-Image block": qwen, "DDPM UNet, whole": ddpm}


class _TimedRun:
    """Stands in for a graph's `run`, to time the graph or to skip it and return its last outputs."""

    def __init__(self, run: Callable[[list[Tensor]], Sequence[Tensor]]) -> None:
        self._run, self.is_skipped, self.seconds = run, False, 0.0

    def __call__(self, tensors: list[Tensor]) -> Sequence[Tensor]:
        start = perf_counter()
        if not self.is_skipped:
            self._outputs = self._run(tensors)
        self.seconds = perf_counter() - start
        return self._outputs


@torch.no_grad()
def measure(subject: BlockSubject, calls: int = 100) -> CallCost:
    given: list[Any] = []
    api.optimize(subject.model.eval(), backend="eager", strict=True)
    with subject.block.register_forward_pre_hook(lambda _, *arguments: given.extend(arguments), with_kwargs=True):
        subject.step.run(subject.model)
    (args, kwargs), executor = given, executor_of(subject.block)
    assert isinstance(executor, BlockExecutor)
    (obtained,) = executor.state.graphs.obtained
    timed = vars(obtained.graph)["run"] = _TimedRun(obtained.graph.run)

    def median(function: Callable[..., Any], count: int) -> float:
        def once() -> float:
            timed.seconds, start = 0.0, perf_counter()
            function(*args, **kwargs)
            return perf_counter() - start - timed.seconds

        return 1e6 * statistics.median(once() for _ in range(count))

    with_graph, eager = median(subject.block.forward, calls), median(own_forward(subject.block), calls)
    timed.is_skipped = True
    return CallCost(median(subject.block.forward, 10 * calls), with_graph, eager)


def main() -> None:
    print(f"{'Microseconds a call':<20}{'Layers':>8}{'Ours, alone':>13}{'Ours, between graphs':>22}{'Eager block':>13}")
    with tempfile.TemporaryDirectory() as store:
        os.environ["HOTBLOCKS_CACHE"] = store
        for name, make in SUBJECTS.items():
            subject = make()
            cost, layers = measure(subject), len(list(subject.block.modules()))
            print(f"{name:<20}{layers:>8}{cost.alone:>13.0f}{cost.with_graph:>22.0f}{cost.eager:>13.0f}")


if __name__ == "__main__":
    main()
