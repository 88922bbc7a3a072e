"""Bundles of real pipelines: exported, run inside the pipeline, and run with no hotblocks."""

import copy
import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
from command_line import assert_same, command, plain  # noqa: F401
from diffusers.models.attention_processor import AttnProcessor
from diffusers.pipelines.qwenimage import pipeline_qwenimage_edit_plus
from loras import make_lora
from marks import slow
from tiny_pipelines import DDPM, DDPM_REVISION, OTHER_SIZE, build, call_kwargs, input_image, pixels
from toy_models import Stack, assert_matches, tokens

import hotblocks
from hotblocks import HotblocksError, HotblocksWarning
from hotblocks.cli import main

pytestmark = pytest.mark.filterwarnings("error::hotblocks.HotblocksWarning")
SIDES = {"sd": (16, 64), "flux": (32, 64), "qwen_edit": (128, 384)}
DOCS = Path(__file__).parents[2] / "docs" / "export.md"


def shallow(name, **config):
    """With one block of each kind, since exporting takes seconds for each."""
    pipe = build(name)
    model = pipe.unet if name == "sd" else pipe.transformer
    changes = {
        "sd": {"block_out_channels": (16, 16), "layers_per_block": 0, "mid_block_type": None},
        "flux": {"num_layers": 1, "num_single_layers": 1},
        "qwen_edit": {"num_layers": 1},
    }[name]
    if name == "sd":
        changes["down_block_types"] = ("DownBlock2D",) * 2
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        smaller = type(model).from_config(model.config, **changes | config).eval()
    setattr(pipe, "unet" if name == "sd" else "transformer", smaller)
    return pipe


@pytest.fixture(scope="module", autouse=True)
def small_references():
    """As small as the smallest picture that the bundles are made for."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pipeline_qwenimage_edit_plus, "VAE_IMAGE_SIZE", 128 * 128)
        yield


@pytest.fixture(scope="module")
def bundle_of(tmp_path_factory):
    @functools.cache
    def export(name, backend):
        sides = SIDES[name]
        return hotblocks.export(
            shallow(name), tmp_path_factory.mktemp(name), backend=backend, height=sides, width=sides
        )

    return export


def assert_draws_as_eager(pipe, bundle, name, *calls):
    wanted = [pixels(pipe(**call_kwargs(name, **call))) for call in calls]
    hotblocks.optimize(pipe, bundle=bundle)
    graph = next(iter(bundle.manifest["models"].values()))["graphs"][0]
    for call, want in zip(calls, wanted, strict=True):
        assert_matches(pixels(pipe(**call_kwargs(name, **call))), want)
    assert {(record.source, record.backend) for record in hotblocks.report(pipe).graphs} == {
        ("bundle", bundle.manifest["backend"])
    }
    return graph


def varied_calls(name):
    height, width = OTHER_SIZE[name]
    other = {"sd": {"guidance_scale": 1.0}, "flux": {"max_sequence_length": 7}, "qwen_edit": {"prompt": "a"}}[name]
    return {}, {"height": height, "width": width, "num_images_per_prompt": 3}, other


@pytest.mark.parametrize(("name", "backend"), [("sd", "openvino"), slow("flux", "onnx"), ("qwen_edit", "onnx")])
def test_one_graph_serves_other_sizes_batches_and_prompts(name, backend, bundle_of):
    bundle = bundle_of(name, backend)
    assert assert_draws_as_eager(shallow(name), bundle, name, *varied_calls(name))["serves"] == [""]
    assert [len(model["errors"]) for model in bundle.manifest["models"].values()] == [2]


def test_a_scheduler_with_fractional_timesteps_needs_no_other_bundle(bundle_of):
    pipe = shallow("sd")
    pipe.scheduler = diffusers.EulerDiscreteScheduler.from_config(pipe.scheduler.config, use_karras_sigmas=True)
    assert_draws_as_eager(pipe, bundle_of("sd", "openvino"), "sd", {"num_inference_steps": 3})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ({"height": 80}, r"the height is out of range, as sample.shape\[2\] is 40 and must be 8 to 32"),
        ({"num_images_per_prompt": 5}, r"the batch is out of range.* It serves batch 1 to 4, height 16 to 64"),
        (
            {"cross_attention_kwargs": {"scale": 0.5}},
            "cross_attention_kwargs.scale left out, and this one has it as 0.5",
        ),
    ],
)
def test_a_call_that_it_was_not_made_for_is_named(call, message, bundle_of):
    pipe = hotblocks.optimize(shallow("sd"), bundle=bundle_of("sd", "openvino"))
    with pytest.raises(HotblocksError, match=message):
        pipe(**call_kwargs("sd", **call))


def fuse_a_lora(pipe):
    pipe.load_lora_weights(make_lora(pipe))
    pipe.fuse_lora()
    pipe.unload_lora_weights()


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda pipe: pipe.load_lora_weights(make_lora(pipe)), "has a LoRA"),
        (fuse_a_lora, r"other weights: .*to_q.weight has other values"),
        (lambda pipe: pipe.unet.set_attn_processor(AttnProcessor()), "processor was AttnProcessor2_0, and that is now"),
        (lambda pipe: pipe.enable_freeu(0.9, 0.2, 1.2, 1.4), "s1 was unset, and that is now 0.9"),
        (lambda pipe: pipe.unet.register_to_config(center_input_sample=True), "center_input_sample was false"),
        (lambda pipe: pipe.unet.conv_in.register_forward_hook(lambda *_: None), "a forward hook on conv_in"),
        (lambda pipe: pipe.to(torch.bfloat16), "in bfloat16, and it was made for float32"),
    ],
)
def test_a_changed_model_is_refused(change, message, when, bundle_of):
    pipe, bundle = shallow("sd"), bundle_of("sd", "openvino")
    if when == "after":
        hotblocks.optimize(pipe, bundle=bundle)(**call_kwargs("sd"))
    change(pipe)
    with pytest.raises(HotblocksError, match=message):
        pipe(**call_kwargs("sd")) if when == "after" else hotblocks.optimize(pipe, bundle=bundle)


def test_it_serves_again_once_a_lora_is_unloaded_and_restore_removes_it(bundle_of):
    pipe = hotblocks.optimize(shallow("sd"), bundle=bundle_of("sd", "openvino"))
    before = pixels(pipe(**call_kwargs("sd")))
    pipe.load_lora_weights(make_lora(pipe))
    with pytest.raises(HotblocksError, match="has a LoRA"):
        pipe(**call_kwargs("sd"))
    pipe.unload_lora_weights()
    assert np.array_equal(pixels(pipe(**call_kwargs("sd"))), before)
    assert_matches(pixels(copy.deepcopy(pipe)(**call_kwargs("sd"))), before)
    assert pixels(hotblocks.restore(pipe)(**call_kwargs("sd", height=80))).shape[1] == 80


@pytest.mark.parametrize("name", [slow("flux"), "qwen_edit"])
def test_the_onnx_file_runs_with_neither_hotblocks_nor_torch(name, bundle_of, tmp_path):
    """By the code in the docs, at a size and a prompt length that the export never saw."""
    bundle, pipe, calls = bundle_of(name, "onnx"), shallow(name), []
    pipe.transformer.register_forward_hook(
        lambda _, __, given, result: calls.append((given, result[0])), with_kwargs=True
    )
    pipe(**call_kwargs(name, height=OTHER_SIZE[name][0], width=OTHER_SIZE[name][1]))
    given, want = calls[0]
    np.savez(tmp_path / "inputs.npz", **{key: each for key, each in given.items() if isinstance(each, torch.Tensor)})
    rotary = next(block for block in DOCS.read_text(encoding="utf-8").split("```") if "def qwen_rotary" in block)
    script = f"""
import sys
sys.modules.update(torch=None, hotblocks=None, diffusers=None, onnx=None)
import numpy as np, onnxruntime
{rotary.removeprefix("python")}
inputs = dict(np.load("inputs.npz"))
if shapes := {given.get("img_shapes")}:
    inputs |= qwen_rotary(shapes[0], inputs["encoder_hidden_states"].shape[1], axes=(4, 6, 6))
session = onnxruntime.InferenceSession({str(bundle.folder / "transformer" / "model.onnx")!r})
np.save("result.npy", session.run(["sample"], inputs)[0])
print({{value.name: value.shape for value in session.get_inputs()}})
"""
    environment = {**os.environ, "ORT_DISABLE_TELEMETRY": "1"}
    run = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert_matches(np.load(tmp_path / "result.npy"), want)
    assert "'hidden_states': ['batch', 'patches', 16]" in run.stdout
    assert "'encoder_hidden_states': ['batch', 'tokens', 32]" in run.stdout


def test_weights_are_outside_the_onnx_file_which_names_no_path(bundle_of):
    """That is what lets a model pass protobuf's 2 GB."""
    import onnx

    file = bundle_of("qwen_edit", "onnx").folder / "transformer" / "model.onnx"
    weights = onnx.load(file, load_external_data=False).graph.initializer
    assert max(len(weight.raw_data) for weight in weights) <= 256
    assert {entry.value for weight in weights for entry in weight.external_data[:1]} == {"model.onnx.data"}
    assert b".py" not in file.read_bytes()


@pytest.mark.slow
def test_outer_code_that_computes_with_python_sizes_is_cut_to_blocks(tmp_path):
    pipe = shallow("qwen_edit", zero_cond_t=True, num_layers=2)
    with pytest.warns(HotblocksWarning, match="cut into its blocks.*sizes that it is given as Python numbers"):
        bundle = hotblocks.export(pipe, tmp_path, backend="openvino", height=(128, 384), width=(128, 384))
    graph = assert_draws_as_eager(pipe, bundle, "qwen_edit", *varied_calls("qwen_edit"))
    assert graph["serves"] == ["transformer_blocks.0", "transformer_blocks.1"]
    with pytest.raises(HotblocksError, match="the batch is out of range"):
        pipe(**call_kwargs("qwen_edit", num_images_per_prompt=5))


@pytest.mark.slow
def test_static_leaves_an_unpadded_prompt_free_with_or_without_its_mask(tmp_path):
    parts = shallow("qwen_edit", zero_cond_t=True).components
    pipe = diffusers.QwenImagePipeline(**{name: part for name, part in parts.items() if name != "processor"})
    size = {"height": 128, "width": 128}
    bundle = hotblocks.export(pipe, tmp_path, backend="openvino", batch=2, static=True, **size)
    [graph] = bundle.manifest["models"]["transformer"]["graphs"]
    assert graph["serves"] == [""] and "encoder_hidden_states_mask" in graph["form"]["inputs"]

    def draw(prompts):
        generator = torch.Generator().manual_seed(0)
        return pipe(prompts, num_inference_steps=2, generator=generator, output_type="np", **size).images

    batches = ["a fox", "a bear on the left"], ["a", "b"]
    wanted = list(map(draw, batches))
    hotblocks.optimize(pipe, bundle=bundle)
    for prompts, want in zip(batches, wanted, strict=True):
        assert_matches(draw(prompts), want)


@pytest.mark.slow
def test_a_controlnet_is_bundled_too_with_its_scale_as_an_input(tmp_path):
    base = build("sd")
    controlnet = diffusers.ControlNetModel.from_unet(base.unet, conditioning_embedding_out_channels=(8, 8)).eval()
    for weight in controlnet.parameters():  # Its last layers start at zero.
        torch.nn.init.normal_(weight, std=0.2, generator=torch.Generator().manual_seed(0))
    pipe = diffusers.StableDiffusionControlNetPipeline.from_pipe(base, controlnet=controlnet)
    bundle = hotblocks.export(pipe, tmp_path, backend="openvino", static=True)
    assert bundle.manifest["models"].keys() == {"unet", "controlnet"}
    calls = [{"image": input_image(), "controlnet_conditioning_scale": scale} for scale in (1.0, 0.3)]
    assert not np.allclose(*(pixels(pipe(**call_kwargs("sd", **call))) for call in calls), atol=1e-3)
    assert_draws_as_eager(pipe, bundle, "sd", *calls)


def test_the_commands_export_a_model_and_generate_from_it(command, capfd):  # noqa: F811
    pipe = shallow("sd")
    pipe.save_pretrained("model")
    flags = "export model --backend onnx --output bundle --device cpu --static --height 48 --json"
    assert main(flags.split()) == 0
    out, err = capfd.readouterr()
    assert json.loads(out)["ranges"] == {"batch": [1, 1], "height": [48, 48], "width": [32, 32]}
    assert "warning" not in err

    call = ["--compile", "--dtype", "auto", "--bundle", "bundle", "--prompt", "a fox", "--seed", 1, "--height", 48]
    assert_same(command.pictures(Path("model"), *call), plain(pipe, 1, prompt="a fox", height=48, width=32))
    assert [graph["source"] for graph in json.loads(command.out)["report"]["graphs"]] == ["bundle"]
    assert "cannot take a LoRA" in command.error(Path("model"), *call, "--lora", "style.safetensors")
    assert command.run("sd", *call, "--output", "other/") == 2
    assert "made for other weights" in command.err
    assert main(flags.split()) == 2
    assert "already holds a bundle" in capfd.readouterr().err


@pytest.mark.codegen
def test_an_aoti_bundle_runs_with_no_compiler_and_more_threads(tmp_path, store):
    bundle = hotblocks.export(Stack(), tmp_path / "bundle", backend="aoti", args=(tokens(),))
    assert bundle.manifest["models"]["Stack"]["graphs"][0]["serves"] == ["blocks.0", "blocks.1", "blocks.2"]
    script = f"""
import torch, hotblocks
from toy_models import *
torch.set_num_threads({torch.get_num_threads() + 1})
model = hotblocks.optimize(Stack(), bundle={str(bundle.folder)!r})
own = Stack()
with torch.no_grad():
    for batch in (1, 4):
        assert_matches(model(tokens(batch=batch)), own(tokens(batch=batch)))
print(hotblocks.report(model))
"""
    environment = {**os.environ, "CXX": "no-such-compiler", "PATH": ""}
    run = subprocess.run(
        [sys.executable, "-c", script],
        cwd=Path(__file__).parents[1] / "support",
        env=environment,
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stderr
    assert "bundled  Stack.blocks.0 and 2 more (aoti back end" in run.stdout
    assert "loops are cut for" in run.stdout
    assert not store.exists()


@pytest.mark.slow
@pytest.mark.parametrize("backend", [pytest.param("aoti", marks=pytest.mark.codegen), "onnx", "openvino"])
@pytest.mark.parametrize("name", ["ddpm", "sd", "flux", "qwen_edit"])
def test_each_back_end_on_each_model(name, backend, tmp_path):
    if name == "ddpm":
        pipe = diffusers.DDIMPipeline.from_pretrained(DDPM, revision=DDPM_REVISION)
        bundle, calls = hotblocks.export(pipe, tmp_path, backend=backend), [{"batch_size": 1}, {"batch_size": 3}]
    else:
        pipe, calls = build(name) if name == "sd" else shallow(name), varied_calls(name)
        bundle = hotblocks.export(pipe, tmp_path, backend=backend, height=SIDES[name], width=SIDES[name])
    print(bundle)
    assert_draws_as_eager(pipe, bundle, name, *calls)
