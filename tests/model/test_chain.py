"""The order of a chain's places, and how it gets on with other code that stands in for `forward`."""

import copy
import itertools

import pytest
import torch
from toy_models import Block, tokens

from hotblocks.model.chain import CallKind, Executor, Installation, attach, chain_of, is_replaced, remove_chains


class Noting(Executor):
    def __init__(self, name, seen):
        self.name, self.seen = name, seen

    def __call__(self, *given):
        *rest, call = given
        self.seen.append((self.name, call.kind))
        return rest[0](call) if rest else call.eagerly()


PLACES = ("step", "skip", "weights", "executor")


def test_places_keep_their_order_however_they_are_filled(no_grad):
    for order in itertools.permutations(PLACES):
        block, installation, seen = Block(), Installation(), []
        for place in order:
            attach(block, installation).put(place, Noting(place, seen))
        block(tokens())
        assert seen == [(place, CallKind.INFERENCE) for place in PLACES]


@pytest.mark.parametrize(
    ("call", "kind"),
    [(lambda block: block, CallKind.TRAINING), (torch.vmap, CallKind.TRACED)],
    ids=["training", "vmap"],
)
def test_a_call_is_classified(call, kind):
    attach(block := Block(), Installation()).put("executor", Noting("executor", seen := []))
    call(block)(tokens())
    assert seen == [("executor", kind)]


def test_a_chain_that_other_code_has_kept_ends_with_its_installation(no_grad):
    block, old, seen = Block(), Installation(), []
    wanted = block(tokens())
    attach(block, old).put("executor", Noting("old", seen))
    kept = block.forward
    block.forward = wrapper = lambda x: 2 * kept(x)
    old.is_over = True
    attach(block, Installation()).put("weights", Noting("new", seen))
    assert is_replaced(block) and torch.equal(block(tokens()), 2 * wanted)
    assert [name for name, _ in seen] == ["new"]
    remove_chains(block)
    assert block.forward is wrapper


def test_a_copy_runs_its_own_module_and_places(no_grad):
    attach(block := Block(), Installation()).put("weights", Noting("weights", seen := []))
    twin = copy.deepcopy(block)
    twin.gain = 0.0
    assert torch.equal(twin(tokens()), tokens())
    assert not seen and len(chain_of(twin).weights.seen) == 1
