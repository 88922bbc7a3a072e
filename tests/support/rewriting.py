"""Rewrites a function's graph, and holds the result against the function itself."""

import torch
from torch import nn
from toy_models import assert_matches

from hotblocks.compiler.call import Call
from hotblocks.compiler.rewrites import rewrite
from hotblocks.compiler.snapshot.block import BlockSnapshot
from hotblocks.compiler.tracing import trace


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *tensors):
        return self.function(*tensors)


def rewritten(function, *tensors, backend="eager", symbolic=False):
    """The names of the rewrites that applied, and the graph that they left."""
    graph = trace(BlockSnapshot(Function(function), {}), Call(tensors, {}), symbolic=symbolic).graph
    return rewrite(graph, backend), graph


def check(function, *tensors, backend="eager"):
    applied, graph = rewritten(function, *tensors, backend=backend)
    (output,) = graph(*Call(tensors, {}).inputs())
    eager = function(*tensors)
    assert_matches(output, eager, exactly(function, *tensors))
    assert output.is_contiguous() or not eager.is_contiguous()
    return applied, graph.code


def exactly(function, *tensors):
    return function(*(tensor.to(torch.promote_types(tensor.dtype, torch.float64)) for tensor in tensors))


def random(*shape, seed=0, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=dtype)
