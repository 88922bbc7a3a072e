"""What people change from picture to picture compiles nothing."""

import math

import pytest
import torch
from marks import slow
from tiny_pipelines import OTHER_SIZE, build, call_kwargs, input_image, pixels
from toy_models import Block, Stack, assert_matches, counts, take_for_a_library, tokens, with_twin

import hotblocks

pytestmark = pytest.mark.filterwarnings("error::hotblocks.HotblocksWarning")
take_for_a_library(__name__)


def size(name, turned=False):
    return dict(zip(("width", "height") if turned else ("height", "width"), OTHER_SIZE[name], strict=True))


def graphs_after(pipe, eager, name, **overrides):
    assert_matches(*(pixels(each(**call_kwargs(name, **overrides))) for each in (pipe, eager)))
    return sum(counts(pipe))


CHANGES = {
    "flux": [{"max_sequence_length": 17, "guidance_scale": 1.5}, {"true_cfg_scale": 2.0, "negative_prompt": "dull"}],
    "qwen_edit": [{"true_cfg_scale": 2.5, "image": [input_image(), input_image(1, 32, 96)]}],
    "wan": [{"num_frames": 9, "max_sequence_length": 20}, {"num_frames": 1, "guidance_scale": 1.0}],
}


@pytest.mark.parametrize(("name", "kinds"), [slow("flux", 2), slow("qwen_edit", 1), ("wan", 1)])
def test_a_transformer_has_one_graph_for_each_kind_of_block(name, kinds):
    pipe, eager = hotblocks.optimize(build(name), backend="eager", strict=True), build(name)
    usual = [{}, {"prompt": "a much longer prompt " * 3, "seed": 5, **size(name)}]
    for change in (*usual, {"prompt": "x", "num_inference_steps": 3, **size(name, turned=True)}, *CHANGES[name]):
        assert graphs_after(pipe, eager, name, **change) == kinds, change
    for each in (pipe, eager):
        each.transformer.load_state_dict({key: value * 0.9 for key, value in each.transformer.state_dict().items()})
    assert graphs_after(pipe, eager, name) == kinds
    batch = "num_videos_per_prompt" if name == "wan" else "num_images_per_prompt"
    for count in (2, 3, 1):
        assert graphs_after(pipe, eager, name, **{batch: count}) <= 2 * kinds


@pytest.mark.parametrize(
    ("name", "shapes", "graphs"), [slow("sd", "auto", 2), slow("sd", "dynamic", 1), ("wan", "static", 2)]
)
def test_shapes_overrides_the_default(name, shapes, graphs):
    pipe, eager = hotblocks.optimize(build(name), backend="eager", shapes=shapes, strict=True), build(name)
    assert graphs_after(pipe, eager, name, **size(name)) == 1
    assert (
        graphs_after(pipe, eager, name, **size(name, turned=True), **{"num_frames": 9} if name == "wan" else {})
        == graphs
    )


class ToldItsGrid(Block):
    def forward(self, x, height, width):
        return super().forward(x.unflatten(1, (height, width)).flip(1).flatten(1, 2)) / width


class WantsARealInt(Block):
    def forward(self, x, count):
        return super().forward(x) * (count if type(count) is int else 0)


class LooksUp(Block):
    def forward(self, x, index):
        return super().forward(x) * [0.1 * step for step in range(20)][index]


class AsksEitherOr(Block):
    def forward(self, x):
        batch, length, _ = x.shape
        x = x * (2 if length > 6 else 3)
        return super().forward(x) * (5 if (length == 7) | (batch == 2) else 1)


def test_a_guard_with_an_or_excuses_no_other(no_grad):
    model, twin = with_twin(Stack(AsksEitherOr), strict=True)
    for length, batch in ((9, 2), (4, 2), (7, 3), (9, 3)):
        assert_matches(model(tokens(length, batch)), twin(tokens(length, batch)))


def test_a_failed_guard_is_named_in_the_report(store, no_grad):
    model, _ = with_twin(Stack(AsksEitherOr), strict=True)
    model(tokens(5))
    model(tokens(9))
    assert hotblocks.report(model).graphs[1].reason == "the stored graph needs args[0].shape[1] <= 6"


class RoundsAndChooses(Block):
    def forward(self, x):
        x = x * math.ceil(x.shape[1] / 4)
        return super().forward(torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)))


def test_a_graph_may_round_sizes_and_hold_other_graphs(no_grad):
    model, twin = with_twin(Stack(RoundsAndChooses), strict=True)
    for x in (tokens(5).abs(), -tokens(9).abs()):
        assert_matches(model(x), twin(x))
    assert sum(counts(model)) == 1


@pytest.mark.usefixtures("no_grad")
class TestSizesAsInts:
    @pytest.mark.parametrize("backend", ["eager", slow("auto", codegen=True)])
    def test_they_are_symbolic_too(self, backend):
        model, twin = with_twin(Stack(ToldItsGrid), backend=backend, strict=True)
        for height, width in ((4, 4), (3, 7), (9, 2)):
            x = tokens(height * width)
            assert_matches(model(x, height, width=width), twin(x, height, width=width))
        assert sum(counts(model)) == 1

    def test_a_block_that_needs_their_values_gets_a_graph_for_each(self):
        model, twin = with_twin(Stack(WantsARealInt), strict=True)
        for count in (2, 3, 2):
            assert_matches(model(tokens(), count), twin(tokens(), count))
        assert sum(counts(model)) == 2

    def test_one_that_changes_at_each_call_stops_compiling(self, store):
        model, twin = with_twin(Stack(LooksUp))
        with pytest.warns(hotblocks.HotblocksWarning, match="has had over 4 values"):
            for index in range(2, 12):
                assert_matches(model(tokens(), index), twin(tokens(), index))
        assert sum(counts(model)) == 4
