"""`optimize(..., backend=...)` with the engines, which keep a copy of the weights."""

import copy
import importlib.util
import os
import subprocess
import sys

import diffusers
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from loras import make_lora, scaled
from marks import slow
from tiny_pipelines import DDPM, DDPM_REVISION, build, call_kwargs, pixels
from torch import nn
from toy_models import Block, Stack, assert_matches, counts, tokens, with_twin

import hotblocks
from hotblocks import HotblocksError, HotblocksWarning
from hotblocks.compiler import binding
from hotblocks.compiler.binding import WeightWatch

pytestmark = [pytest.mark.filterwarnings("error::hotblocks.HotblocksWarning"), pytest.mark.usefixtures("no_grad")]
ENGINES = ["onnx", "openvino"]
each_engine = pytest.mark.parametrize("backend", ENGINES)


@pytest.fixture
def engines_made(monkeypatch):
    made, make = [], binding.Binding.__init__

    def counted(self, graph, weights, inputs, held):
        made.append(len(held))
        make(self, graph, weights, inputs, held)

    monkeypatch.setattr(binding.Binding, "__init__", counted)
    return made


@each_engine
def test_one_stored_graph_serves_each_block_every_size_and_other_weights(backend, store, engines_made):
    for seed, expected in ((0, (1, 0)), (1, (0, 1))):
        model, twin = with_twin(Stack(seed=seed), backend=backend, strict=True)
        results = [(model(x), twin(x)) for x in (tokens(), tokens(9, 3), tokens(seed=1))]
        for got, want in results:  # only now, so that a reused output would show
            assert_matches(got, want)
        assert counts(model) == expected
    assert engines_made == [4] * 6
    assert [graph.backend for graph in hotblocks.report(model).graphs] == [backend]


CHANGES = {
    "in place": lambda model: model.blocks[1].linear.weight[3, 3].add_(1),
    "through .data": lambda model: model.blocks[1].linear.weight.data.mul_(2),
    "new .data": lambda model: setattr(model.blocks[1].linear.weight, "data", torch.eye(8)),
    "new parameter": lambda model: setattr(model.blocks[1].linear, "bias", nn.Parameter(torch.ones(8))),
    "state dict": lambda model: model.load_state_dict(Stack(seed=5).state_dict()),
    "attribute": lambda model: setattr(model.blocks[1], "gain", 3.0),
}


@each_engine
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_takes_effect(backend, change):
    model, twin = with_twin(Stack(), backend=backend, strict=True)
    before = model(tokens())
    CHANGES[change](model), CHANGES[change](twin)
    assert_matches(model(tokens()), twin(tokens()))
    assert not torch.allclose(model(tokens()), before, atol=1e-3)


@given(st.lists(st.integers(0, 40), max_size=3), st.sampled_from([torch.float32, torch.bfloat16]), st.booleans())
def test_the_watch_sees_a_raw_write_to_all_of_any_weight(shape, dtype, transposed):
    weight = torch.zeros(shape, dtype=dtype)
    weights = [torch.ones(3), weight.transpose(0, -1) if transposed else weight]
    watch = WeightWatch(weights)
    assert watch.holds_for(weights)
    weight.data.add_(1)
    assert watch.holds_for(weights) == (weight.numel() == 0)


@each_engine
def test_a_raw_write_to_one_element_takes_effect(backend):
    model, twin = with_twin(Stack(), backend=backend, strict=True)
    model(tokens())
    for each in (model, twin):
        each.blocks[0].linear.weight.data[2, 4] += 1
    assert_matches(model(tokens()), twin(tokens()))


@pytest.mark.parametrize("backend", [pytest.param("onnx", marks=pytest.mark.slow), "openvino"])
def test_a_lora_takes_effect_loaded_scaled_and_fused(backend, engines_made):
    pipe = build("flux")
    del pipe.transformer.transformer_blocks[:], pipe.transformer.single_transformer_blocks[2:]
    eager, pictures = copy.deepcopy(pipe), []
    hotblocks.optimize(pipe, backend=backend, shapes="static", strict=True)

    def draw(change=lambda _: None, **keywords):
        change(pipe), change(eager)
        got, want = (pixels(each(**call_kwargs("flux", **keywords))) for each in (pipe, eager))
        assert_matches(got, want)
        assert not any(np.allclose(got, old, atol=3e-4, rtol=0) for old in pictures)
        pictures.append(got)

    def fuse_unseen(each):
        """Between two calls, so that the model looks as it did before."""
        each.load_lora_weights(make_lora(each, seed=1))
        each.fuse_lora()
        each.unload_lora_weights()

    draw()
    draw(fuse_unseen)
    assert any("weights changed" in note for note in hotblocks.report(pipe).notes)
    draw(lambda each: each.load_lora_weights(make_lora(each)))
    made = len(engines_made)
    draw(**scaled("flux", 0.5))
    assert len(engines_made) == made


@each_engine
def test_under_a_budget_weights_stay_inputs(backend):
    model = Stack(depth=8)
    model, twin = with_twin(model, backend=backend, strict=True, memory=2048)
    assert hotblocks.report(model).plan["components"][0]["streamed_bytes"]
    with pytest.warns(HotblocksWarning, match=f"memory budget, so {backend} takes them as inputs"):
        for seed in range(3):
            assert_matches(model(tokens(seed=seed)), twin(tokens(seed=seed)))


def test_says_that_it_replays_no_cuda_graphs():
    model, twin = with_twin(Stack(), backend="onnx", cuda_graphs=True)
    with pytest.warns(HotblocksWarning, match="onnx back end .* no CUDA graphs"):
        assert_matches(model(tokens()), twin(tokens()))


def test_context_parallelism_is_refused_by_name():
    from hotblocks.options import Options
    from hotblocks.setup import conflicts

    with pytest.raises(HotblocksError, match="The openvino back end cannot exchange tokens"):
        conflicts.check(Options(backend="openvino", parallel="context"))


def test_openvino_keeps_float32_exact():
    """Left to itself it computes in bfloat16 on CPUs that have it, which is off by 1e-3 and more."""
    torch.manual_seed(0)
    model, twin = with_twin(nn.Linear(256, 256).eval(), backend="openvino", strict=True)
    x = torch.randn(64, 256)
    assert (model(x) - twin(x)).abs().max() < 1e-5


def test_bfloat16_runs_on_openvino_and_onnx_says_what_to_use():
    x = tokens().bfloat16()
    model, twin = with_twin(Stack().bfloat16(), backend="openvino", strict=True)
    assert_matches(model(x), twin(x), copy.deepcopy(twin).float()(x.float()))
    with pytest.raises(HotblocksError, match=r'lacks a kernel.*dtype="fp32"'):
        hotblocks.optimize(model, backend="onnx", strict=True)(x)


def test_optimize_picks_a_dtype_that_onnx_runtime_has():
    model = hotblocks.optimize(Stack(), backend="onnx", device="cpu", dtype="auto")
    assert "Chose float32: ONNX Runtime needs it on a CPU." in hotblocks.report(model).notes
    assert hotblocks.report(model).dtype == "float32"


def test_load_picks_a_dtype_that_onnx_runtime_has(saved):
    pipe = hotblocks.load(saved("sd"), backend="onnx", device="cpu")
    assert pipe.unet.dtype == torch.float32


@pytest.mark.parametrize(("backend", "package"), [("onnx", "onnxscript"), ("openvino", "openvino")])
def test_a_missing_extra_names_its_install_command(backend, package, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name, *rest: None if name == package else find(name, *rest))
    model = Stack(Block)
    with pytest.raises(HotblocksError, match=rf'`pip install .*{package}.*`, or `pip install "\.\[{backend}\]"`'):
        hotblocks.optimize(model, backend=backend)
    assert "forward" not in vars(model.blocks[0])


def test_the_runtimes_send_nothing_and_leave_the_home_folder_alone(tmp_path):
    script = """
import os, sys, threading
from unittest import mock

class Witness:
    switches = {}
    def find_spec(self, name, path, target=None):
        self.switches.setdefault(name, dict(os.environ))

sys.meta_path.insert(0, Witness())
with mock.patch("socket.socket.connect") as connect, mock.patch("socket.getaddrinfo") as look_up:
    with mock.patch("urllib.request.urlopen") as send:
        import torch
        from hotblocks.compiler.backends import onnx, openvino

        assert not {"openvino", "onnxruntime"} & sys.modules.keys()
        onnx.library()
        runtime = openvino.library()
        runtime.convert_model(torch.export.export(torch.nn.ReLU(), (torch.ones(1),)))
        import openvino_telemetry
        assert not openvino_telemetry.Telemetry().consent
        openvino_telemetry.Telemetry().force_shutdown(1.0)
assert not (connect.called or look_up.called or send.called)
# ONNX Runtime sends from native code, where no mock reaches, so its switch is what can be seen.
assert Witness.switches["onnxruntime"]["ORT_DISABLE_TELEMETRY"] == "1"
"""
    # OpenVINO is also silent wherever one of these says that it runs in CI.
    hidden = ("CI", "TF_BUILD", "JENKINS_URL", "OPENVINO_TELEMETRY_OPTOUT", "ORT_DISABLE_TELEMETRY", "XDG_CACHE_HOME")
    environment = {name: value for name, value in os.environ.items() if name not in hidden} | {"HOME": str(tmp_path)}
    run = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "backend"),
    [slow(name, backend) for name in ("trained ddpm", "sd", "flux", "qwen_edit") for backend in ENGINES],
)
def test_a_pipeline_matches_eager(name, backend):
    pipe = diffusers.DDIMPipeline.from_pretrained(DDPM, revision=DDPM_REVISION) if " " in name else build(name)
    keywords = name.removeprefix("trained ")
    want = pixels(pipe(**call_kwargs(keywords)))
    hotblocks.optimize(pipe, backend=backend, strict=True)
    assert_matches(pixels(pipe(**call_kwargs(keywords))), want)
    assert {graph.backend for graph in hotblocks.report(pipe).graphs} == {backend}
