"""`load_model` gives what `from_pretrained` gives, and reads no weights to do it."""

import json
import math
import shutil
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace

import diffusers
import pytest
import torch
import transformers
from marks import slow
from safetensors.torch import load_file, save_file
from tiny_pipelines import NAMES, build

from hotblocks import HotblocksError
from hotblocks.loading import StoredModel, load_model, load_pipeline, open_checkpoint, transformers_models
from hotblocks.loading.weights import choose_weights, open_weights
from hotblocks.memory.offload import move_in
from hotblocks.memory.sources import OpenFile
from hotblocks.memory.streamed import StreamedTensor

DTYPES = (torch.float32, torch.bfloat16)


@contextmanager
def counting_reads():
    """Yields the size of each read from a weight file."""
    sizes, read_into = [], OpenFile.read_into

    def counted(file, target, offset):
        sizes.append(len(target))
        read_into(file, target, offset)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(OpenFile, "read_into", counted)
        yield sizes


def reference(stored, dtype):
    keyword = "dtype" if issubclass(stored.model_class, transformers.PreTrainedModel) else "torch_dtype"
    return stored.model_class.from_pretrained(str(stored.folder), variant=stored.variant, **{keyword: dtype})


def tensors(model):
    return dict((*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)))


def settings(layer):
    configs = {name: getattr(layer, name, None) for name in ("config", "generation_config")}
    configs = {name: value.to_dict() if hasattr(value, "to_dict") else value for name, value in configs.items()}
    # diffusers lists these in the order of a set.
    if defaulted := (configs["config"] or {}).get("_use_default_values"):
        configs["config"] = {**configs["config"], "_use_default_values": sorted(defaulted)}
    return type(layer), layer.training, getattr(layer, "name_or_path", None), configs


def assert_same(model, expected):
    assert [settings(layer) for layer in model.modules()] == [settings(layer) for layer in expected.modules()]
    assert list(model.state_dict()) == list(expected.state_dict())
    # These list a tied weight once.
    assert list(dict(model.named_parameters())) == list(dict(expected.named_parameters()))
    assert list(dict(model.named_buffers())) == list(dict(expected.named_buffers()))
    found = tensors(model)
    for name, tensor in tensors(expected).items():
        assert (type(found[name]), found[name].requires_grad) == (type(tensor), tensor.requires_grad), name
        assert found[name].dtype == tensor.dtype and torch.equal(found[name], tensor), name


def check(stored, dtype):
    with counting_reads() as reads:
        model = load_model(stored, dtype)
        assert not reads
        assert all(isinstance(weight, StreamedTensor) for weight in model.parameters())
        move_in(model)
        assert reads
    assert_same(model, reference(stored, dtype))
    return model


def rewrite(path, change):
    save_file(change({name: tensor.clone() for name, tensor in load_file(path).items()}), path, {"format": "pt"})


def renamed(*pairs):
    def rename(name):
        return next((name.replace(new, old, 1) for new, old in pairs if new in name), name)

    def change(weights):
        result = {rename(name): tensor for name, tensor in weights.items()}
        assert result.keys() != weights.keys()
        return result

    return change


def stored_in(folder, model_class):
    weights = choose_weights([file.name for file in folder.iterdir()], "model", "test")
    return StoredModel(model_class, folder, weights.variant, open_weights(folder, weights, model_class, {}))


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture
def copy_of(saved, tmp_path):
    return lambda name: shutil.copytree(saved(name), tmp_path / name)


@pytest.mark.parametrize("name", NAMES)
def test_each_model_equals_the_librarys(saved, name):
    for stored in open_checkpoint(saved(name)).models.values():
        for dtype in DTYPES:
            check(stored, dtype)


@pytest.mark.parametrize("name", [name if name in ("flux", "qwen_edit") else slow(name) for name in NAMES])
def test_each_model_equals_the_librarys_from_shards_of_a_bf16_variant(tmp_path, name):
    build(name).to(torch.bfloat16).save_pretrained(tmp_path, variant="bf16", max_shard_size="40KB")
    models = open_checkpoint(tmp_path).models.values()
    assert max(len(stored.shards) for stored in models) > 1
    for stored in models:
        for dtype in DTYPES:
            check(stored, dtype)


@pytest.mark.parametrize("name", NAMES)
def test_building_a_pipeline_reads_no_weights(saved, name):
    checkpoint = open_checkpoint(saved(name))
    with counting_reads() as reads:
        pipe = load_pipeline(checkpoint, torch.bfloat16)
    assert not reads
    assert all(isinstance(next(getattr(pipe, part).parameters()), StreamedTensor) for part in checkpoint.models)


def test_layers_that_need_float32_keep_it(saved):
    models = open_checkpoint(saved("wan")).models
    for name in ("text_encoder", "transformer"):
        assert {weight.dtype for weight in check(models[name], torch.float16).parameters()} == {
            torch.float16,
            torch.float32,
        }


def test_old_attention_names(copy_of):
    folder = copy_of("ddpm")
    change = renamed(("to_q", "query"), ("to_k", "key"), ("to_v", "value"), ("to_out.0", "proj_attn"))
    rewrite(folder / "unet/diffusion_pytorch_model.safetensors", change)
    check(open_checkpoint(folder).models["unet"], torch.bfloat16)


def test_old_qwen_names_and_generation_settings(copy_of):
    folder = copy_of("qwen_edit") / "text_encoder"

    def as_published(weights):
        old = {name.replace("model.visual", "visual").replace(".language_model", ""): t for name, t in weights.items()}
        assert {"visual.merger.ln_q.weight", "model.norm.weight"} <= old.keys()
        return old

    rewrite(folder / "model.safetensors", as_published)
    stored = open_checkpoint(folder.parent).models["text_encoder"]
    edit_json(folder / "generation_config.json", repetition_penalty=1.05, _from_model_config=False)
    assert check(stored, torch.bfloat16).generation_config.repetition_penalty == 1.05
    (folder / "generation_config.json").unlink()
    edit_json(folder / "config.json", repetition_penalty=1.5)
    assert check(stored, torch.bfloat16).generation_config.repetition_penalty == 1.5


def test_old_clip_names_and_position_ids(copy_of):
    def as_published(weights):
        weights["embeddings.position_ids"] = torch.arange(77)[None]
        return {"text_model." + name.removeprefix("text_model."): tensor for name, tensor in weights.items()}

    folder = copy_of("sd")
    rewrite(folder / "text_encoder/model.safetensors", as_published)
    check(open_checkpoint(folder).models["text_encoder"], torch.bfloat16)


@pytest.mark.parametrize("difference", [0, 1])
def test_a_tied_weight_stored_twice_is_tied_only_if_equal(copy_of, monkeypatch, difference):
    def twice(weights):
        again = weights["shared.weight"].clone()
        again[-1, -1] += difference
        return weights | {"encoder.embed_tokens.weight": again}

    folder = copy_of("flux")
    rewrite(folder / "text_encoder_2/model.safetensors", twice)
    stored = open_checkpoint(folder).models["text_encoder_2"]
    monkeypatch.setattr(transformers_models, "_COMPARED_AT_ONCE", 100)
    with counting_reads() as reads:
        model = load_model(stored, torch.float32)
    assert (model.shared.weight is model.encoder.embed_tokens.weight) == (difference == 0)
    assert difference or max(reads) == 400
    assert all(isinstance(weight, StreamedTensor) for weight in model.parameters())
    move_in(model)
    # Values only, since transformers 5.0 leaves even equal copies untied.
    torch.testing.assert_close(tensors(model), tensors(reference(stored, torch.float32)), rtol=0, atol=0)


def test_a_safety_checker(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.CLIPConfig(text_config=sizes, vision_config=sizes, projection_dim=8)
    checker = diffusers.pipelines.stable_diffusion.StableDiffusionSafetyChecker
    checker(config).save_pretrained(tmp_path)
    check(stored_in(tmp_path, checker), torch.float16)


def test_a_legacy_class_becomes_its_successor(tmp_path):
    sizes = {"num_attention_heads": 2, "attention_head_dim": 4, "num_layers": 1, "sample_size": 8}
    diffusers.DiTTransformer2DModel(**sizes).save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", _class_name="Transformer2DModel")
    model = check(stored_in(tmp_path, diffusers.Transformer2DModel), torch.bfloat16)
    assert type(model) is diffusers.DiTTransformer2DModel


def test_buffers_from_the_file(tmp_path):
    vae = diffusers.AutoencoderKLFlux2(block_out_channels=(8,) * 4, norm_num_groups=4, latent_channels=2)
    vae.bn.running_mean.normal_()
    vae.bn.num_batches_tracked += 3
    vae.save_pretrained(tmp_path)
    assert check(stored_in(tmp_path, type(vae)), torch.bfloat16).bn.num_batches_tracked == 3


@pytest.mark.parametrize("part", ["unet", "text_encoder"])
def test_of_two_sets_of_weights_the_librarys_choice_is_loaded(copy_of, tmp_path, part):
    folder = copy_of("sd")
    other = getattr(build("sd"), part).requires_grad_(False)
    next(other.parameters()).add_(1)
    other.save_pretrained(tmp_path / "other", max_shard_size="40KB")
    shutil.copytree(tmp_path / "other", folder / part, dirs_exist_ok=True)
    check(open_checkpoint(folder).models[part], torch.float32)


class OwnLoader(diffusers.UNet2DModel):
    @classmethod
    def from_pretrained(cls, *args, **kwargs):
        return super().from_pretrained(*args, **kwargs)


class ReshapesInPlace(diffusers.UNet2DModel):
    def _fix_state_dict_keys_on_load(self, state_dict):
        state_dict["conv_in.bias"].unsqueeze_(0).squeeze_(0)


@pytest.mark.parametrize("model_class", [OwnLoader, ReshapesInPlace])
def test_what_cannot_be_left_unread_is_loaded_by_its_library(saved, model_class):
    stored = replace(open_checkpoint(saved("ddpm")).models["unet"], model_class=model_class)
    assert_same(load_model(stored, torch.bfloat16), reference(stored, torch.bfloat16))


def test_quantized_weights_are_not_taken_for_plain_ones(copy_of):
    folder = copy_of("ddpm")
    edit_json(folder / "unet/config.json", quantization_config={"quant_method": "next_years"})
    with pytest.raises(HotblocksError, match="next_years"):
        load_model(open_checkpoint(folder).models["unet"], torch.float32)


def test_running_out_of_memory_points_to_the_budget(saved):
    class Huge(diffusers.UNet2DModel):
        def __init__(self):
            torch.empty(2**60, dtype=torch.uint8)

    with pytest.raises(HotblocksError, match=r"Out of memory.*`memory`"):
        load_model(replace(open_checkpoint(saved("ddpm")).models["unet"], model_class=Huge), torch.float32)


def save_sparse(model, path):
    """Write bf16 zeros that take no room on disk, and return their size."""
    header, size = {}, 0
    for name, tensor in model.state_dict().items():
        start, size = size, size + 2 * math.prod(tensor.shape)
        header[name] = {"dtype": "BF16", "shape": tensor.shape, "data_offsets": [start, size]}
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + size)
    return size


MEASURE = """
import re, sys, torch
from pathlib import Path
from hotblocks.loading import load_pipeline, open_checkpoint

def status(name):
    return int(re.search(name + r":\\s+(\\d+)", Path("/proc/self/status").read_text())[1]) * 1024

load_pipeline(open_checkpoint(sys.argv[1]), torch.float32)  # for its imports
before = status("VmRSS")
pipe = load_pipeline(open_checkpoint(sys.argv[2]), torch.float32)
assert sys.argv[2] not in Path("/proc/self/maps").read_text()
print(status("VmHWM") - before, sum(w.nbytes for m in (pipe.transformer, pipe.text_encoder_2) for w in m.parameters()))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs sparse files and /proc")
@pytest.mark.slow
def test_a_full_size_checkpoint_is_loaded_and_converted_in_little_memory(saved, copy_of):
    folder = copy_of("flux")
    xxl = transformers.T5Config(
        d_model=4096, d_ff=10240, d_kv=64, num_heads=64, num_layers=24, feed_forward_proj="gated-gelu"
    )
    with torch.device("meta"):
        transformer, encoder = diffusers.FluxTransformer2DModel(), transformers.T5EncoderModel(xxl)
    transformer.save_config(folder / "transformer")
    xxl.save_pretrained(folder / "text_encoder_2")
    size = save_sparse(transformer, folder / "transformer/diffusion_pytorch_model.safetensors")
    size += save_sparse(encoder, folder / "text_encoder_2/model.safetensors")
    command = [sys.executable, "-c", MEASURE, str(saved("flux")), str(folder)]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    growth, weights = map(int, output.split())
    assert weights > size > 30e9
    assert growth < 100e6
