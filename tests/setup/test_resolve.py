"""Deciding changes nothing, a refused call leaves the model as it was, and a dry run decides as a real one does."""

import gc
import re
import weakref

import pytest
import torch
from tiny_pipelines import build
from toy_models import Stack, assert_matches, tokens, with_twin

import hotblocks
from hotblocks import HotblocksError, api
from hotblocks.loading import open_checkpoint
from hotblocks.model.components import Role, describe
from hotblocks.options import MemoryLimit, Options
from hotblocks.runtime.state import state_of
from hotblocks.setup import conflicts
from hotblocks.setup.resolve import resolve
from hotblocks.setup.runtime import Runtime


def everything_in(model):
    modules = [layer for module in describe(model).modules.values() for layer in module.modules()]
    attributes = [(type(layer), {name: id(value) for name, value in vars(layer).items()}) for layer in modules]
    weights = [
        (id(each), type(each), each.dtype, each.stride()) for layer in modules for each in layer.parameters(False)
    ]
    return set(vars(model)), attributes, weights


def test_resolving_changes_nothing_and_gives_each_component_its_own_options():
    pipe = build("flux")
    before = everything_in(pipe)
    options = {"dtype": "bf16", "memory": "auto", "quantize": "int8", "step_cache": "fast", "attention": "native"}
    setup = resolve(describe(pipe), Options.from_keywords(options))
    assert everything_in(pipe) == before
    assert (setup.placement.dtype, setup.plan.streams) == (torch.bfloat16, False)
    found = {
        name: (own.role, own.options.compile, bool(own.options.step_cache)) for name, own in setup.components.items()
    }
    assert found["transformer"] == (Role.DENOISER, True, True)
    assert found["vae"] == (Role.AUTOENCODER, False, False)
    assert found["text_encoder"] == (Role.ENCODER, False, False)


@pytest.mark.parametrize("was_optimized", [False, True])
@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"memory": "16B", "quantize": "int8"}, "at least|smallest"),
        ({"dtype": "fp64", "quantize": "int8"}, "float64 cannot be quantised"),
        ({"quantize": "int8", "backend": "onnx"}, "full-precision copy"),
        ({"step_cache": "fast"}, "step_cache cannot be used"),
        ({"attention": "native"}, "cannot take attention"),
        ({"device": "cuda:99"}, "no cuda:99"),
        ({"strict": True}, "`forward` was replaced"),
    ],
)
def test_a_refused_call_leaves_the_model_as_it_was(options, words, was_optimized, no_grad):
    model, twin = with_twin(Stack()) if was_optimized else (Stack(), Stack())
    forward = model.blocks[2].forward
    model.blocks[2].forward = lambda x: forward(x)
    before = everything_in(model)
    with pytest.raises(HotblocksError, match=words):
        hotblocks.optimize(model, **{"dtype": "bf16", **options})
    assert everything_in(model) == before
    assert_matches(model(tokens()), twin(tokens()))


def test_a_component_that_would_outgrow_its_pipelines_budget_is_refused_as_it_is():
    pipe = build("wan")
    with pytest.raises(HotblocksError) as refusal:
        hotblocks.optimize(pipe, dtype="bf16", memory="16B")
    smallest = re.findall(r"[\d.]+[KM]iB", str(refusal.value))[-1]
    hotblocks.optimize(pipe, dtype="bf16", memory=smallest, backend="eager")
    before = everything_in(pipe)
    with pytest.raises(HotblocksError, match=r"at least|smallest"):
        hotblocks.optimize(pipe.transformer, dtype="fp64")
    assert everything_in(pipe) == before


def test_weights_with_no_values_are_refused_before_the_others_are_rounded():
    model = Stack(depth=8)
    model.blocks[1].to("meta")
    before = everything_in(model)
    with pytest.raises(HotblocksError, match="meta device"):
        hotblocks.optimize(model, dtype="bf16", memory="1KiB")
    assert everything_in(model) == before


def test_a_refused_budget_leaves_torchaos_weights_as_they_were():
    quantization = pytest.importorskip("torchao.quantization")
    quantization.quantize_(model := Stack(), quantization.Int8WeightOnlyConfig(version=2))
    before = everything_in(model)
    with pytest.raises(HotblocksError, match=r"at least|smallest"):
        hotblocks.optimize(model, quantize="int8", memory="16B")
    assert everything_in(model) == before


@pytest.mark.parametrize(
    "options", [{}, {"memory": "200KiB", "dtype": "bf16", "quantize": "int8", "step_cache": "fast"}]
)
def test_a_dry_run_has_the_setup_that_loading_applies(saved, monkeypatch, options):
    applied, apply = [], Runtime.apply
    monkeypatch.setattr(
        Runtime, "apply", lambda self, model, setup: (applied.append(setup), apply(self, model, setup))[1]
    )
    options = {"memory": "1GiB", **options}
    hotblocks.load(saved("wan"), **options)
    headers = open_checkpoint(saved("wan"), headers_only=True)
    dry, (real,) = api.resolve_checkpoint(headers, Options.from_keywords(options)), applied
    plans = [setup.plan.to_dict() for setup in (dry, real)]
    for plan in plans:
        plan["components"].sort(key=lambda row: row["name"])
    assert plans[0] == plans[1]
    assert (dry.placement, dry.components, dry.notes) == (real.placement, real.components, real.notes)


def test_a_conflict_is_refused_before_anything_is_opened():
    with pytest.raises(HotblocksError, match="cannot skip layers"):
        hotblocks.load("no/such-model", bundle="no-such-folder", step_cache="fast")
    conflicts.check(Options.from_keywords({"bundle": "folder", "memory": "auto", "step_cache": 0}))


@pytest.mark.parametrize(
    ("given", "fields"),
    [(" Auto ", {}), ("8GiB", {"size": 2**33}), (2**20, {"size": 2**20}), ("12.5 %", {"share": 1 / 8})],
)
def test_memory_has_one_type_once_it_is_parsed(given, fields):
    assert Options.from_keywords({"memory": given}).memory == MemoryLimit(**fields)


def test_a_pipeline_has_one_runtime_which_keeps_nothing_alive():
    pipe = hotblocks.optimize(build("wan"), backend="eager", memory="1GiB")
    runtime = state_of(pipe.transformer).runtime
    hotblocks.optimize(pipe.transformer, backend="eager", shapes="static")
    assert {state_of(module).runtime for module in describe(pipe).modules.values()} == {runtime}
    assert runtime.pipeline is pipe
    encoder = weakref.ref(pipe.text_encoder)
    del pipe
    gc.collect()
    assert runtime.pipeline is None and encoder() is None
