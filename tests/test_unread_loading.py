"""`load_model` gives what `from_pretrained` gives, and reads no weights to do it."""

import shutil
from contextlib import contextmanager

import diffusers
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tiny_pipelines import NAMES, build

from hotblocks.loading import load_model, load_pipeline, open_checkpoint
from hotblocks.weights.sources import OpenFile
from hotblocks.weights.streamed import StreamedTensor, read_in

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
        read_in(model)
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


@pytest.fixture
def copy_of(saved, tmp_path):
    return lambda name: shutil.copytree(saved(name), tmp_path / name)


@pytest.mark.parametrize("name", NAMES)
def test_each_model_equals_the_librarys(saved, name):
    for stored in open_checkpoint(saved(name)).models.values():
        for dtype in DTYPES:
            check(stored, dtype)


@pytest.mark.parametrize("name", NAMES)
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
