"""Small stacks that trace in under a second, for tests of the machinery rather than of a model."""

import copy

import torch
from torch import nn

import hotblocks
from hotblocks.accuracy import matches_eager
from hotblocks.compiler.snapshot import provenance

WIDTH = 8


def take_for_a_library(module_name):
    """Its blocks are then found in the store with no tracing, as diffusers' are. Any other test's class is foreign."""
    provenance.MODEL_LIBRARIES.add(module_name)


take_for_a_library(__name__)


class Block(nn.Module):
    def __init__(self, index=0):
        super().__init__()
        self.index = index  # never read
        self.gain = 1.0
        self.norm = nn.LayerNorm(WIDTH)
        self.linear = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return x + self.gain * torch.tanh(self.linear(self.norm(x)))


class Stack(nn.Module):
    def __init__(self, block=Block, depth=3, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.blocks = nn.ModuleList(block(index) for index in range(depth))
        self.eval()

    def forward(self, x, *args, **kwargs):
        for block in self.blocks:
            x = block(x, *args, **kwargs)
        return x


def tokens(length=5, batch=2, seed=0):
    return torch.randn(batch, length, WIDTH, generator=torch.Generator().manual_seed(seed))


def with_twin(model, **options):
    """The model optimised, and an eager copy of it."""
    twin = copy.deepcopy(model)
    return hotblocks.optimize(model, **{"backend": "eager", **options}), twin


def assert_matches(output, eager, reference=None):
    """With no reference of higher precision, only the rule's stricter half, closeness to eager, can pass."""
    output, eager = torch.as_tensor(output), torch.as_tensor(eager)
    assert output.dtype == eager.dtype
    reference = eager if reference is None else torch.as_tensor(reference)
    assert matches_eager(output, eager, reference), f"off by up to {(output - eager).abs().max()}"


def counts(model):
    report = hotblocks.report(model)
    return report.compiles, report.cache_hits
