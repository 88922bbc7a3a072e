"""CUDA graphs, on the simulated device and, marked `gpu`, on a real one."""

import copy
import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from marks import slow
from simulated_gpu import LIVE_POOLS, SimulatedPool
from tiny_pipelines import build, call_kwargs, input_image, pixels
from toy_models import Block, Stack, assert_matches, counts, tokens, with_twin

import hotblocks
from hotblocks import HotblocksWarning
from hotblocks.runtime.accelerator import GRAPH_POOLS
from hotblocks.runtime.cuda_graphs import MOST_CAPTURES_IN_A_ROW, MOST_SHAPES

pytestmark = [pytest.mark.usefixtures("no_grad"), pytest.mark.filterwarnings("error::hotblocks.HotblocksWarning")]


@pytest.fixture
def simulated(monkeypatch):
    monkeypatch.setitem(GRAPH_POOLS, "cpu", SimulatedPool)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)], ids=["simulated", "cuda"])
def device(request, monkeypatch):
    if request.param == "cpu":
        request.getfixturevalue("simulated")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    return request.param


def graphs(model):
    return hotblocks.report(model).cuda_graphs


def test_the_simulated_device_spoils_an_output_that_is_kept():
    pool, output = SimulatedPool(None), torch.zeros(2)
    with pool.in_order():
        replay = pool.capture(lambda: output.copy_(torch.ones(2)))
        assert output.tolist() == [0, 0]
        replay()
        assert output.tolist() == [1, 1]
    assert output.isnan().all()


@pytest.mark.parametrize("backend", ["eager", slow("auto", codegen=True)])
def test_qwen_edit_with_two_images_true_cfg_and_max_autotune(device, backend):
    def picture(pipe, **overrides):
        images = [input_image(0), input_image(1, 64, 96)]
        arguments = {"image": images, "negative_prompt": "blurry, dark", "num_inference_steps": 3, **overrides}
        return pipe(**call_kwargs("qwen_edit", output_type="latent", **arguments)).images.cpu()

    eager = build("qwen_edit").to(device)
    pipe = hotblocks.optimize(build("qwen_edit"), device=device, backend=backend, mode="max-autotune", strict=True)
    guided = picture(eager, true_cfg_scale=4.0)
    assert_matches(picture(pipe, true_cfg_scale=4.0), guided)
    # Had the second branch overwritten the first, the two would be equal, and this is the picture that would come.
    assert not np.allclose(picture(eager, true_cfg_scale=1.0, prompt="blurry, dark"), guided, atol=1e-3)
    assert sum(counts(pipe)) == 1
    # Four blocks, two prompt lengths, three steps. The first step runs directly.
    assert (graphs(pipe)["captures"], graphs(pipe)["replays"]) == (4 * 2, 4 * 2 * 2)


def test_a_unet_replays_by_default(device):
    pipe, eager = hotblocks.optimize(build("ddpm"), device=device, backend="eager"), build("ddpm").to(device)
    outputs = [pixels(each(**call_kwargs("ddpm", num_inference_steps=4))) for each in (pipe, eager)]
    assert_matches(*outputs)
    assert graphs(pipe)["replays"] == 3


def test_outputs_belong_to_the_caller(device):
    model, twin = with_twin(Stack().to(device), cuda_graphs=True)
    inputs = [tokens(seed=seed).to(device) for seed in range(4)]
    outputs = [model(x) for x in inputs]
    for x, output in zip(inputs, outputs, strict=True):
        assert_matches(output, twin(x))
    assert graphs(model)["replays"] == 3 * 3


@pytest.mark.parametrize(
    ("model", "make_input", "sizes"),
    [
        (Stack(depth=6), tokens, 30),
        slow(torch.nn.Conv1d(2, 2, 3, padding=1), lambda length: torch.ones(1, 2, length), 3 * MOST_SHAPES),
    ],
    ids=["one graph", "a graph a size"],
)
def test_memory_stays_bounded_over_many_shapes(device, model, make_input, sizes):
    model, twin = with_twin(copy.deepcopy(model).to(device), cuda_graphs=True)
    gc.collect()  # the pools of earlier tests
    held = []
    for length in range(sizes + 1, 1, -1):
        x = make_input(length).to(device)
        for _ in range(2):
            assert_matches(model(x), twin(x))
        held.append(torch.cuda.memory_reserved() if device == "cuda" else len(LIVE_POOLS))
    assert max(held) <= max(held[: 2 * MOST_SHAPES])
    assert graphs(model)["evictions"] == graphs(model)["captures"] * (sizes - MOST_SHAPES) // sizes > 0
    # One input and one output for each shape that is kept, however many blocks there are.
    kept = range(2, 2 + MOST_SHAPES)
    assert graphs(model)["buffer_bytes"] == sum(2 * make_input(length).nbytes for length in kept)


def test_weights_that_move_at_each_call_are_not_captured_for_ever(device):
    model, twin = with_twin(Stack(depth=1).to(device), cuda_graphs=True)
    x, weight, places = tokens().to(device), model.blocks[0].linear.weight, []
    with pytest.warns(HotblocksWarning, match="its weights move between calls"):
        for _ in range(10):
            places.append(weight.data)
            weight.data = weight.data.clone()
            assert_matches(model(x), twin(x))
    assert graphs(model)["captures"] == MOST_CAPTURES_IN_A_ROW


def test_weights_that_move_or_change_take_effect(device):
    model, twin = with_twin(Stack().to(device), cuda_graphs=True)
    x = tokens().to(device)
    model(x), model(x)
    for each in (model, twin):
        each.blocks[0].linear.weight.data = each.blocks[0].linear.weight.data * 2
        each.blocks[1].linear.weight.mul_(3)
    assert_matches(model(x), twin(x))
    assert graphs(model)["captures"] == 3 + 1


def test_threads_do_not_share_a_replay(device):
    model, twin = with_twin(Stack().to(device), cuda_graphs=True)
    inputs = [tokens(seed=seed).to(device) for seed in range(40)]
    model(inputs[0])
    with ThreadPoolExecutor(4) as threads:
        outputs = list(threads.map(torch.no_grad()(model), inputs))
    for x, output in zip(inputs, outputs, strict=True):
        assert_matches(output, twin(x))


def test_a_block_that_reads_values_on_the_host_is_not_captured(device):
    class ReadsValue(Block):
        def forward(self, x):
            return super().forward(x) + x[x > 0].sum()

    model, twin = with_twin(Stack(ReadsValue).to(device), cuda_graphs=True, strict=True)
    x = tokens().to(device)
    with pytest.warns(HotblocksWarning, match="without CUDA graphs: it reads a tensor's values"):
        assert_matches(model(x), twin(x))
    assert graphs(model)["captures"] == 0


def test_a_failed_capture_is_reported_and_the_block_still_runs(simulated, monkeypatch):
    def refuse(self, work):
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr(SimulatedPool, "capture", refuse)
    model, twin = with_twin(Stack(), cuda_graphs=True)
    with pytest.warns(HotblocksWarning, match="not permitted") as caught:
        for _ in range(3):
            assert_matches(model(tokens()), twin(tokens()))
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("options", "length", "captured"),
    [
        ({}, 5, True),
        ({}, 70_000, False),
        ({"mode": "reduce-overhead"}, 70_000, True),
        ({"mode": "max-autotune"}, 70_000, True),
        ({"mode": "max-autotune-no-cudagraphs"}, 5, False),
        ({"mode": "max-autotune", "cuda_graphs": False}, 5, False),
    ],
)
def test_when_graphs_are_on(simulated, options, length, captured):
    model, _ = with_twin(Stack(), **options)
    model(tokens(length)), model(tokens(length))
    assert (graphs(model)["captures"] > 0) == captured


def test_asking_for_them_on_a_cpu_is_answered():
    model, _ = with_twin(Stack(), cuda_graphs=True)
    with pytest.warns(HotblocksWarning, match="No CUDA graphs, since the model is on cpu"):
        model(tokens())
