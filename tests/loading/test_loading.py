import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny_pipelines import build, call_kwargs, pixels

from hotblocks import HotblocksError
from hotblocks.loading import load_pipeline, open_checkpoint

UNET = "unet/diffusion_pytorch_model.safetensors"


def load(model, dtype=torch.float32):
    return load_pipeline(open_checkpoint(model, None), dtype)


def refusal(model):
    with pytest.raises(HotblocksError) as caught:
        load(model)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def drop_a_weight(path):
    weights = load_file(path)
    name = sorted(weights)[0]
    save_file({key: value.clone() for key, value in weights.items() if key != name}, path, {"format": "pt"})
    return name


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved("sd"), tmp_path / "my model [1]")


@pytest.fixture
def sharded(tmp_path):
    build("ddpm").save_pretrained(tmp_path, max_shard_size="200KB")
    return tmp_path


@pytest.mark.parametrize("name", ["sd", "sdxl", "flux", "wan", "ddpm"])
def test_a_loaded_pipeline_draws_what_the_saved_one_did(saved, name):
    checkpoint = open_checkpoint(saved(name), None)
    assert checkpoint.has_vae == (name != "ddpm")
    loaded = load_pipeline(checkpoint, torch.float32)
    np.testing.assert_allclose(pixels(loaded(**call_kwargs(name))), pixels(build(name)(**call_kwargs(name))), atol=1e-4)


def test_every_model_gets_the_dtype(folder):
    pipe = load(folder, torch.bfloat16)
    assert {pipe.unet.dtype, pipe.vae.dtype, pipe.text_encoder.dtype} == {torch.bfloat16}


def test_paths_as_people_type_them(folder, monkeypatch):
    monkeypatch.setenv("HOME", str(folder.parent))
    monkeypatch.chdir(folder.parent)
    for spelling in (f"~/{folder.name}/", folder.name, f"{folder}/model_index.json"):
        assert open_checkpoint(spelling, None).folder.resolve() == folder.resolve()


@pytest.mark.parametrize("shard_size", ["1GB", "200KB"])
def test_a_checkpoint_with_only_fp16_files_loads(tmp_path, shard_size):
    pipe = build("sd").to(torch.float16)
    pipe.save_pretrained(tmp_path, variant="fp16", max_shard_size=shard_size)
    assert torch.equal(load(tmp_path).unet.conv_in.weight, pipe.unet.conv_in.weight.float())


def test_what_is_no_pipeline(folder, tmp_path):
    assert "There is no folder" in refusal(tmp_path / "absent")
    assert f"Did you mean {folder}?" in refusal(folder / "unet")
    assert f"Did you mean {folder}?" in refusal(tmp_path)
    assert "single file" in refusal(folder / UNET)
    assert "empty" in refusal("")
    with pytest.raises(HotblocksError, match="no revisions"):
        open_checkpoint(folder, "main")


@pytest.mark.parametrize("keep", [0, 20, -1])
def test_truncated_weights_are_named(folder, keep):
    (folder / UNET).write_bytes((folder / UNET).read_bytes()[:keep])
    assert f"{folder / UNET} is truncated" in refusal(folder)


def tensor(dtype="F32", shape=(2,), offsets=(0, 8)):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


@pytest.mark.parametrize(
    ("header", "cause"),
    [
        (b"{", "not JSON"),
        (b"\xff", "not JSON"),
        pytest.param(b"[" * 100_000, "not JSON", id="nested"),
        ([], "not a JSON object"),
        ({"a": None}, "do not agree"),
        ({"a": tensor(dtype="F33")}, "do not agree"),
        ({"a": tensor(shape=[3])}, "do not agree"),
        ({"a": tensor(shape=[-1, -2])}, "do not agree"),
        ({"a": tensor(shape=[2.0])}, "do not agree"),
        ({"a": tensor(offsets=[-8, 0])}, "do not agree"),
        ({"a": tensor(), "b": tensor(shape=[0, 2**62, 2**62], offsets=[8, 8])}, "do not agree"),
        ({"a": tensor(), "b": tensor()}, "overlap"),
        ({"a": tensor(shape=[1], offsets=[4, 8])}, "gap"),
        ({"a": tensor(shape=[1], offsets=[0, 4])}, "its header describes"),
        ({"a": tensor(shape=[2**40], offsets=[0, 2**42])}, "its header describes"),
    ],
)
def test_a_header_is_not_taken_on_trust(folder, header, cause):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    (folder / UNET).write_bytes(len(text).to_bytes(8, "little") + text + bytes(8))
    message = refusal(folder)
    assert f"{folder / UNET} is truncated or damaged" in message and cause in message


def test_a_clone_without_git_lfs(folder):
    (folder / UNET).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n")
    assert "git lfs pull" in refusal(folder)


def test_a_missing_shard_is_named(sharded):
    shard = sorted(sharded.glob("unet/*.safetensors"))[1]
    shard.unlink()
    assert f"{shard} is missing" in refusal(sharded)


@pytest.mark.parametrize("file", [UNET, "text_encoder/model.safetensors"])
def test_a_missing_weight_is_not_made_up(folder, file):
    name = drop_a_weight(folder / file)
    assert name in refusal(folder)


def test_a_weight_missing_from_a_shard_is_not_made_up(sharded):
    name = drop_a_weight(sorted(sharded.glob("unet/*.safetensors"))[0])
    assert name in refusal(sharded)


@pytest.mark.parametrize(
    "part", ["vae", "scheduler", "tokenizer", "tokenizer/tokenizer.json", "text_encoder/config.json", UNET]
)
def test_a_missing_part_is_named(folder, part):
    shutil.rmtree(folder / part) if (folder / part).is_dir() else (folder / part).unlink()
    assert part.partition("/")[0] in refusal(folder).replace(str(folder), "")


@pytest.mark.parametrize(("part", "size"), [("unet", "cross_attention_dim"), ("text_encoder", "intermediate_size")])
def test_weights_of_another_shape(folder, part, size):
    edit_json(folder / part / "config.json", **{size: 48})
    assert "do not have the shapes" in refusal(folder)


def test_pickles_are_never_opened(folder):
    (folder / UNET).rename(folder / "unet/diffusion_pytorch_model.bin")
    assert "only pickled weights for its unet" in refusal(folder)
    index = {"metadata": {}, "weight_map": {"conv_in.weight": "diffusion_pytorch_model.bin"}}
    (folder / f"{UNET}.index.json").write_text(json.dumps(index))
    assert "not a safetensors file" in refusal(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"_class_name": ["my_pipeline", "Mine"]}, "custom code for its pipeline"),
        ({"unet": ["my_unet", "Mine"]}, "custom code for its unet"),
        ({"_class_name": "NextYearsPipeline"}, "pip install -U diffusers"),
        ({"_class_name": None}, "no _class_name"),
    ],
)
def test_an_index_that_diffusers_alone_cannot_load(folder, change, message):
    edit_json(folder / "model_index.json", **change)
    assert message in refusal(folder)


@pytest.mark.parametrize("content", [b"", b"[]", b"\xef\xbb\xbf{}", "{}".encode("utf-16")])
def test_an_unreadable_index_is_named(folder, content):
    (folder / "model_index.json").write_bytes(content)
    assert "model_index.json" in refusal(folder)
