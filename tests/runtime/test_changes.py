"""A graph is used only for the block, the code and the call that it is right for."""

import argparse
import collections
import contextvars
import copy
import functools
import io
import sys
import threading
import warnings

import accelerate.hooks
import diffusers.hooks
import numpy as np
import pytest
import torch
import toy_models
from hypothesis import given, settings
from hypothesis import strategies as st
from marks import needs_torchscript
from tiny_pipelines import build
from torch import nn
from toy_models import Block, Stack, assert_matches, counts, tokens, with_twin

import hotblocks
from hotblocks import _torch
from hotblocks.bench import overhead
from hotblocks.bench.step import Step
from hotblocks.compiler.backends import eager as eager_backend
from hotblocks.compiler.graph import Graph
from hotblocks.compiler.snapshot import watch
from hotblocks.compiler.snapshot.block import BlockSnapshot as Snapshot

pytestmark = [pytest.mark.usefixtures("no_grad"), pytest.mark.filterwarnings("ignore:Rebuilding the stored graph")]
OFFSET = 1.0
CONTEXT = contextvars.ContextVar("shift")
LOCAL = threading.local()
LOCAL.k = 0.0
SETTINGS = {"factor": 2.0}


def helper(x):
    return x * SETTINGS["factor"]


class UsesGlobals(Block):
    def forward(self, x):
        return helper(super().forward(x)) + OFFSET


def settled(model, *args):
    """The first calls check everything at length. A change has to be seen by the quick checks that follow."""
    return [model(*args) for _ in range(3)][-1]


CHANGES = {
    "attribute": lambda model: setattr(model.blocks[1], "gain", 0.5),
    "layer attribute": lambda model: setattr(model.blocks[1].norm, "eps", 0.5),
    "new layer": lambda model: setattr(model.blocks[0], "norm", nn.Identity()),
    "bias removed": lambda model: setattr(model.blocks[2].linear, "bias", None),
    "raw write": lambda model: model.blocks[0].linear.weight.data.mul_(2),
    "transposed data": lambda model: setattr(model.blocks[0].linear.weight, "data", model.blocks[0].linear.weight.t()),
    "load_state_dict": lambda model: model.load_state_dict(Stack(seed=1).state_dict()),
    "assigned weights": lambda model: model.load_state_dict(Stack(seed=1).state_dict(), assign=True),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_the_model_takes_effect(change):
    model, twin = with_twin(Stack(), strict=True)
    before = settled(model, tokens())
    for each in (model, twin):
        CHANGES[change](each)
    assert not torch.allclose(twin(tokens()), before, atol=1e-3)
    assert_matches(model(tokens()), twin(tokens()))


@pytest.mark.parametrize("fresh_model", [False, True])
@pytest.mark.parametrize(
    "change",
    [
        lambda patch: patch.setattr(sys.modules[__name__], "OFFSET", 3.0),
        lambda patch: patch.setitem(SETTINGS, "factor", 3.0),
        lambda patch: patch.setattr(sys.modules[__name__], "helper", lambda x: -x),
        lambda patch: patch.setattr(toy_models.Block, "forward", lambda self, x: self.linear(x)),
        lambda patch: patch.setattr(helper, "__code__", (lambda x: x * 5).__code__),
        lambda patch: patch.setattr(torch, "tanh", lambda x: x.sigmoid()),
        lambda patch: patch.setattr(torch, "tanh", functools.wraps(torch.tanh)(lambda x: x.cos())),
    ],
)
def test_a_change_to_the_code_takes_effect(change, fresh_model, monkeypatch):
    model, twin = with_twin(Stack(UsesGlobals), strict=True)
    before = settled(model, tokens())
    change(monkeypatch)
    if fresh_model:
        model, twin = with_twin(Stack(UsesGlobals), strict=True)
    assert not torch.allclose(twin(tokens()), before, atol=1e-3)
    assert_matches(model(tokens()), twin(tokens()))


class Inherits(Block):
    pass


class Slotted:
    __slots__ = ("factor",)


def enclosed(shift):
    def set_shift(value):
        nonlocal shift
        shift = value

    return lambda x: x + shift, set_shift


class HoldsObjects(Block):
    def __init__(self, index):
        super().__init__()
        self.slotted, self.array, self.activations = Slotted(), np.ones(2), [nn.LeakyReLU(0.1)]
        self.slotted.factor = 1.0
        self.args, self.numbers = argparse.Namespace(shift=0.0), [torch.tensor(0.0), torch.zeros(1)]
        self.shift, self.set_shift = enclosed(0.0)

    def forward(self, x):
        x = self.shift(self.activations[0](x)) + self.args.shift + self.numbers[0].item() + len(self.numbers[1])
        return super().forward(x) * self.slotted.factor * float(self.array[0]) + vars(LOCAL)["k"]


@pytest.mark.parametrize(
    ("block", "change"),
    [
        (Inherits, lambda block, patch: patch.setattr(Inherits, "forward", lambda self, x: -x, raising=False)),
        (Block, lambda block, patch: setattr(block, "__class__", UsesGlobals)),
        (HoldsObjects, lambda block, patch: setattr(block.slotted, "factor", 2.0)),
        (HoldsObjects, lambda block, patch: setattr(block.args, "shift", 2.0)),
        (HoldsObjects, lambda block, patch: block.numbers[0].fill_(2.0)),
        (HoldsObjects, lambda block, patch: block.numbers.__setitem__(1, torch.zeros(3))),
        (HoldsObjects, lambda block, patch: block.set_shift(2.0)),
        (HoldsObjects, lambda block, patch: patch.setattr(LOCAL, "k", 2.0)),
        (HoldsObjects, lambda block, patch: block.array.fill(2.0)),
        (HoldsObjects, lambda block, patch: setattr(block.activations[0], "negative_slope", 0.9)),
    ],
)
def test_a_change_to_a_class_or_inside_an_attribute_takes_effect(block, change, monkeypatch):
    model, twin = with_twin(Stack(block, depth=1), strict=True)
    before = settled(model, tokens())
    for each in (model, twin):
        change(each.blocks[0], monkeypatch)
    assert not torch.allclose(twin(tokens()), before, atol=1e-3)
    assert_matches(model(tokens()), twin(tokens()))


def test_a_context_variable_takes_effect_whether_or_not_dynamo_can_read_one():
    class ReadsContext(Block):
        def forward(self, x):
            return super().forward(x) + CONTEXT.get(0.0)

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* runs eager: Dynamo cannot take it")  # as on torch 2.11
        model, twin = with_twin(Stack(ReadsContext, depth=1))
        before = settled(model, tokens())
        CONTEXT.set(CONTEXT.get(0.0) + 1)
        assert not torch.allclose(twin(tokens()), before, atol=1e-3)
        assert_matches(model(tokens()), twin(tokens()))


def _rename_bias(layer):
    layer.offset = layer.bias
    del layer.bias


SMALL_CHANGES = {
    "an equal number": lambda block: setattr(block, "gain", 1),
    "a new parameter": lambda block: setattr(block.linear, "extra", nn.Parameter(torch.ones(1))),
    "a first buffer": lambda block: block.register_buffer("extra", torch.ones(1)),
    "a renamed parameter": lambda block: _rename_bias(block.linear),
    "a recast weight": lambda block: setattr(block.linear.bias, "data", block.linear.bias.double()),
    "a hook": lambda block: block.linear.register_forward_hook(print),
    "a merge into an empty dict": lambda block: block.empty.update({"key": 1}),
    "a reordered dict": lambda block: block.ordered.move_to_end("first"),
    "a name in a list": lambda block: block.names.__setitem__(0, "other"),
    "an array in a list": lambda block: block.names.__setitem__(0, np.ones(2)),
    "a name in a set": lambda block: block.kinds.symmetric_difference_update({"kind", "other"}),
    "an equal number in a list": lambda block: block.sizes.__setitem__(0, 1.0),
}


class HoldsCollections(Block):
    def __init__(self):
        super().__init__()
        self.empty, self.ordered = {}, collections.OrderedDict(first=1, second=2)
        self.names, self.kinds, self.sizes = ["name"], {"kind"}, [1]

    def forward(self, x):
        return super().forward(x) + len(self.empty)


@pytest.mark.parametrize("has_versions", [True, False])
@pytest.mark.parametrize("change", SMALL_CHANGES)
def test_the_quick_checks_of_a_snapshot_miss_nothing(change, has_versions, monkeypatch):
    if not has_versions:
        monkeypatch.setattr(watch, "versions_follow_attributes", lambda: False)
    module = HoldsCollections()
    snapshot = Snapshot(module, {})
    for _ in range(3):
        assert snapshot.current_weights()
    SMALL_CHANGES[change](module)
    for _ in range(2):
        assert snapshot.current_weights() is None


def test_a_snapshot_outlasts_what_no_graph_depends_on():
    module = Block()
    snapshot = Snapshot(module, {})
    for change in (
        lambda: module.requires_grad_(False),
        lambda: module.load_state_dict(Block().state_dict(), assign=True),
        lambda: (setattr(module, "passing", 1), delattr(module, "passing")),
        lambda: setattr(module.linear, "bias", module.norm.bias),
    ):
        change()
        for _ in range(2):
            assert any(weight is module.linear.bias for weight in snapshot.current_weights())


def test_calls_that_nearly_repeat_each_get_their_own_answer():
    Named = collections.namedtuple("Named", "shift")

    class Gathers(Block):
        def forward(self, x, first=None, second=None):
            if isinstance(first, dict):
                first, second = first["first"], first["second"]
            elif isinstance(first, Named):
                first = first.shift
            x = super().forward(x) * (2 if first is second else 1)
            return x + (0 if first is None else first) - (0 if second is None else 3 * second)

    model, twin = with_twin(Stack(Gathers, depth=1), strict=True)
    one, other = tokens(seed=1), tokens(seed=2)
    calls = [
        {"first": one, "second": other},
        {"second": one, "first": other},
        {"first": one, "second": one},
        {"first": {"first": one, "second": other}},
        {"first": {"second": one, "first": other}},
        {"first": one},
        {"first": one.double()},
        {"first": tokens(2, 5).transpose(0, 1)},
        {"first": Named(0.5)},
        {"first": Named(1.5)},
    ]
    for kwargs in calls:
        for _ in range(2):
            assert_matches(model(tokens(), **kwargs), twin(tokens(), **kwargs))


@pytest.mark.filterwarnings("ignore")
def test_a_nested_tensor_in_place_of_a_plain_one_raises():
    model, _ = with_twin(Stack(), strict=True)
    settled(model, tokens())
    with pytest.raises(RuntimeError, match=r"(?i)nested"):
        model(torch.nested.nested_tensor(list(tokens())))


def test_a_switch_that_is_flipped_between_equal_calls_gets_its_own_graph(store):
    model, _ = with_twin(Stack(depth=1), strict=True)
    settled(model, tokens())
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        model(tokens())
    assert counts(model) == (2, 0)


def test_the_cost_of_a_call_can_be_measured_and_leaves_out_the_graph(store, monkeypatch):
    model, clock, run = Stack(), [0.0], Graph.run

    def run_for_a_second(graph, tensors):
        clock[0] += 1
        return run(graph, tensors)

    monkeypatch.setattr(Graph, "run", run_for_a_second)
    monkeypatch.setattr(overhead, "perf_counter", lambda: clock[0])
    assert overhead.measure(overhead.BlockSubject(model, model.blocks[0], Step((tokens(),), {})), calls=2) == (0, 0, 0)
    assert clock[0] > 2


def test_blocks_share_a_graph_unless_they_read_an_attribute_that_differs(store):
    class ReadsIndex(Block):
        def forward(self, x):
            return super().forward(x) + self.index

    for block, graphs in ((Block, 1), (ReadsIndex, 3)):
        model, twin = with_twin(Stack(block), strict=True)
        assert_matches(model(tokens()), twin(tokens()))
        assert counts(model) == (graphs, 0)


@pytest.mark.filterwarnings("error::hotblocks.HotblocksWarning")
@pytest.mark.parametrize("kind", ["closures", "classes"])
def test_blocks_that_differ_only_in_where_a_definition_sits_get_their_own_graphs(kind, store):
    def scaled(factor):
        class Scale(nn.Module):
            def forward(self, x):
                return x * factor

        return Scale() if kind == "classes" else lambda x: x * factor

    class Between(Block):
        def __init__(self, index):
            super().__init__()
            self.before, self.after = scaled(1.0 + index % 2), scaled(2.0 - index % 2)

        def forward(self, x):
            return self.after(super().forward(self.before(x)))

    model, twin = with_twin(Stack(Between, depth=4), strict=True)
    assert_matches(model(tokens()), twin(tokens()))
    assert counts(model) == (2, 0)


def test_an_edit_to_a_diffusers_config_takes_effect():
    unet, eager = hotblocks.optimize(build("ddpm").unet, backend="eager", strict=True), build("ddpm").unet
    sample = torch.randn(2, 3, 16, 16)
    before = settled(unet, sample, 1).sample
    unet.config.center_input_sample = eager.config.center_input_sample = True
    assert not torch.allclose(eager(sample, 1).sample, before, atol=1e-3)
    assert_matches(unet(sample, 1).sample, eager(sample, 1).sample)


class Attends(Block):
    def forward(self, x, context, shift=0.0):
        if x.shape[1] > 6:
            x = x * 2
        return super().forward(x) + context.mean(1, keepdim=True) * (3 if context is x else 1) + shift


def test_sizes_that_are_equal_by_chance_are_not_tied(store):
    model, twin = with_twin(Stack(Attends), strict=True)
    for x, context in ((tokens(4, 4), tokens(4, 4, seed=1)), (tokens(5, 3), tokens(2, 3))):
        assert_matches(model(x, context), twin(x, context))
    assert counts(model) == (1, 0)


def test_any_sizes_strides_and_aliasing_match_eager():
    model, twin = with_twin(Stack(Attends, depth=2), strict=True)

    @settings.get_profile("traced")
    @given(st.integers(1, 3), st.integers(1, 9), st.integers(1, 9), st.sampled_from(["plain", "strided", "same"]))
    def check(batch, length, context_length, layout):
        x = tokens(length, batch)
        if layout == "strided":
            x = tokens(batch, 2 * length).transpose(0, 1)[:, ::2]
        context = x if layout == "same" else tokens(context_length, batch, seed=1)
        assert_matches(model(x, context), twin(x, context))

    check()


def test_a_number_among_the_arguments_takes_effect():
    model, twin = with_twin(Stack(Attends), strict=True)
    for shift in (0.0, 2.5):
        assert_matches(model(tokens(), tokens(), shift), twin(tokens(), tokens(), shift))


@pytest.mark.parametrize("backend", ["eager", pytest.param("aoti", marks=[pytest.mark.codegen, pytest.mark.slow])])
def test_autocast_gets_its_own_graph(backend):
    class Projects(Block):
        def forward(self, x):
            return self.linear(x * torch.tensor([1.0, 2.0] * 4))

    model, twin = with_twin(Stack(Projects, depth=1), backend=backend, strict=True)
    if backend == "eager":
        assert_matches(model(tokens()), twin(tokens()))
    reference = twin(tokens())
    with torch.autocast("cpu", torch.bfloat16):
        assert model(tokens()).dtype == torch.bfloat16
        assert_matches(model(tokens()), twin(tokens()), reference)


def test_inference_mode_shares_the_graph(store):
    with torch.inference_mode():
        model, twin = with_twin(Stack(), strict=True)
        assert_matches(model(tokens()), twin(tokens()))
    assert_matches(model(tokens()), twin(tokens()))
    assert counts(model) == (1, 0)


def test_compiling_leaves_the_random_state_alone(store):
    model, _ = with_twin(Stack(), strict=True)
    before = torch.get_rng_state()
    model(tokens())
    assert torch.equal(torch.get_rng_state(), before)


def _pickled(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, _pickled])
def test_a_copy_runs_compiled_on_its_own_weights(duplicate):
    model, twin = with_twin(Stack(), strict=True)
    model(tokens())
    other = duplicate(model)
    other.load_state_dict(Stack(seed=1).state_dict())
    assert_matches(other(tokens()), Stack(seed=1)(tokens()))
    assert_matches(model(tokens()), twin(tokens()))
    assert counts(other) == (0, 1)


class _DoubleAccelerate(accelerate.hooks.ModelHook):
    def post_forward(self, module, output):
        return 2 * output


class _DoubleDiffusers(diffusers.hooks.ModelHook):
    def new_forward(self, module, *args, **kwargs):
        return 2 * self.fn_ref.original_forward(*args, **kwargs)


@pytest.mark.parametrize("hook_first", [True, False])
@pytest.mark.parametrize(
    "add_hook",
    [
        lambda block: accelerate.hooks.add_hook_to_module(block, _DoubleAccelerate()),
        lambda block: diffusers.hooks.HookRegistry.check_if_exists_or_initialize(block).register_hook(
            _DoubleDiffusers(), "double"
        ),
        lambda block: block.register_forward_hook(lambda _, __, output: 2 * output),
    ],
)
def test_a_hook_on_a_block_runs_round_its_graph(add_hook, hook_first):
    model, twin = Stack(depth=1), Stack(depth=1)
    add_hook(twin.blocks[0])
    steps = [lambda: add_hook(model.blocks[0]), lambda: hotblocks.optimize(model, backend="eager", strict=True)]
    for step in steps if hook_first else reversed(steps):
        step()
    assert_matches(model(tokens()), twin(tokens()))
    assert sum(counts(model)) == 1
    assert_matches(copy.deepcopy(model)(tokens()), twin(tokens()))
    # With a hook inside it, a block still under `strict` would raise.
    hotblocks.restore(model).blocks[0].linear.register_forward_hook(lambda *_: None)
    assert torch.equal(model(tokens()), twin(tokens()))


def test_an_outer_export_or_compile_sees_the_blocks_own_code():
    model, twin = with_twin(Stack(), strict=True)
    assert_matches(torch.export.export(model, (tokens(),)).module()(tokens()), twin(tokens()))
    assert_matches(torch.compile(model, backend="eager", fullgraph=True)(tokens()), twin(tokens()))


@needs_torchscript
@pytest.mark.filterwarnings("ignore:.*jit.*deprecated")
def test_torchscript_traces_the_blocks_own_code():
    model, twin = with_twin(Stack(), strict=True)
    model(tokens())
    other = tokens(seed=1)
    assert torch.equal(torch.jit.trace(model, tokens(), check_trace=False)(other), twin(other))


@pytest.mark.filterwarnings("ignore:.*jit.*deprecated")
def test_transforms_see_the_blocks_own_code():
    model, twin = with_twin(Stack(), strict=True)
    model(tokens())
    other = tokens(seed=1)
    assert torch.equal(*(torch.func.jvp(each, (tokens(),), (other,))[1] for each in (model, twin)))
    assert any("another tool" in note for note in hotblocks.report(model).notes)


def test_a_guard_that_the_back_end_adds_is_kept(store, monkeypatch):
    build_anything = eager_backend.build

    def build_for_short_inputs(graph, folder, mode):
        bool(_torch.fake_inputs(graph)[-1].numel() < 100)  # as Inductor asks before it indexes with 32 bits
        build_anything(graph, folder, mode)

    monkeypatch.setattr(eager_backend, "build", build_for_short_inputs)
    model, _ = with_twin(Stack(), strict=True)
    for length, graphs in ((5, 1), (6, 1), (7, 2)):
        model(tokens(length))
        assert counts(model) == (graphs, 0)


def test_threads_that_start_together_compile_once(store):
    model, twin = with_twin(Stack(), strict=True)
    outputs = {}

    def call(seed):
        with torch.no_grad():
            outputs[seed] = model(tokens(seed=seed))

    threads = [threading.Thread(target=call, args=(seed,)) for seed in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for seed in range(4):
        assert_matches(outputs[seed], twin(tokens(seed=seed)))
    assert counts(model) == (1, 0)
