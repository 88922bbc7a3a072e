"""A bundle serves only the model that was exported, whatever else that model's code reads."""

import copy
import enum
import os
import random
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from diffusers import UNet2DModel
from torch import nn
from torch.overrides import TorchFunctionMode
from toy_models import WIDTH, Block, Stack, assert_matches, tokens

import hotblocks
from hotblocks import HotblocksError, HotblocksWarning
from hotblocks.bundles import transcripts

pytestmark = [pytest.mark.filterwarnings("error::hotblocks.HotblocksWarning"), pytest.mark.usefixtures("no_grad")]
RELEASED = Path(__file__).parent
SETTINGS = {"scale": 1.0, "limit": 1000.0, "is_noisy": False, "kept": None}


class Kind(enum.Enum):
    SOFT, HARD = 1, 2


class Slotted:
    __slots__ = ("shift",)


def squash(x):
    return torch.tanh(x)


class Reader(Block):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__()
        self._activation, self.kind, self.names = "tanh", Kind.SOFT, {"a"}
        self.nested = types.SimpleNamespace(table={1: [0.5]}, slotted=Slotted(), array=np.ones(2), mask=torch.ones(2))
        self.nested.slotted.shift, self.finish = 0.0, lambda x: x
        self.eval()

    def forward(self, x):
        x = super().forward(x) * SETTINGS["scale"] * float(os.environ.get("READER_SCALE", 1))
        x = x.clamp(max=SETTINGS["limit"]) + (random.random() if SETTINGS["is_noisy"] else 0.0)
        if SETTINGS["kept"] is not None:
            SETTINGS["kept"].append(x)
        return self.finish(squash(x) if self._activation == "tanh" else x.relu())


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return hotblocks.export(Reader(), tmp_path_factory.mktemp("reader"), backend="onnx", args=(tokens(),))


def served(bundle, **options):
    model = hotblocks.optimize(Reader(), bundle=bundle, **options)
    assert_matches(model(tokens()), Reader()(tokens()))
    return model


ATTRIBUTES = {
    "kind": lambda model: setattr(model, "kind", Kind.HARD),
    "names": lambda model: model.names.add("b"),
    "nested list": lambda model: model.nested.table[1].append(2),
    "nested slot": lambda model: setattr(model.nested.slotted, "shift", 1.0),
    "nested array": lambda model: model.nested.array.fill(2),
    "nested tensor": lambda model: model.nested.mask.data[1].zero_(),
    "norm": lambda model: setattr(model.norm, "__class__", type("Other", (nn.LayerNorm,), {})),
    "linear.weight through data": lambda model: model.linear.weight.data[3, 4].add_(1e-3),
    "linear.weight through numpy": lambda model: model.linear.weight.detach().numpy()[3].fill(0),
}


@pytest.mark.parametrize("is_loaded", [False, True])
@pytest.mark.parametrize("name", ATTRIBUTES)
def test_an_attribute_of_any_type_is_compared(name, is_loaded, bundle):
    model = served(bundle) if is_loaded else Reader()
    ATTRIBUTES[name](model)
    with pytest.raises(HotblocksError, match=name.split()[0]):
        model(tokens()) if is_loaded else hotblocks.optimize(model, bundle=bundle)


def test_a_private_attribute_that_changes_later_is_refused(bundle):
    model = served(bundle)
    model._activation = "relu"
    with pytest.raises(HotblocksError, match="_activation was 'tanh', and that is now 'relu'"):
        model(tokens())
    model._activation = "tanh"
    assert_matches(model(tokens()), Reader()(tokens()))


def test_a_model_that_comes_with_another_private_attribute_runs_its_own_code(bundle):
    model = Reader()
    model._activation = "relu"
    with pytest.raises(HotblocksError, match="_activation was 'tanh'"):
        hotblocks.optimize(model, bundle=bundle, strict=True)
    assert "forward" not in vars(model)
    with pytest.warns(HotblocksWarning, match="is not used, since it was made when _activation was 'tanh'"):
        hotblocks.optimize(model, bundle=bundle)
    assert torch.equal(model(tokens()), Reader.forward(model, tokens()))
    model._activation = "tanh"
    assert_matches(model(tokens()), Reader()(tokens()))


SURROUNDINGS = {
    "a global": lambda patch, model: patch.setitem(SETTINGS, "scale", 1.01),
    "a limit that this input is within": lambda patch, model: patch.setitem(SETTINGS, "limit", 100.0),
    "the environment": lambda patch, model: patch.setenv("READER_SCALE", "2"),
    "a generator": lambda patch, model: patch.setitem(SETTINGS, "is_noisy", True),
    "a side effect": lambda patch, model: patch.setitem(SETTINGS, "kept", []),
    "a helper": lambda patch, model: patch.setitem(globals(), "squash", torch.sigmoid),
    "a lambda": lambda patch, model: patch.setattr(model, "finish", lambda x: -x),
    "a base class": lambda patch, model: patch.setattr(Block, "forward", lambda self, x: x),
    "torch's layer": lambda patch, model: patch.setattr(nn.LayerNorm, "forward", lambda self, x: x),
    "torch's function": lambda patch, model: patch.setattr(torch, "tanh", torch.sin),
}


@pytest.mark.parametrize("is_loaded", [False, True])
@pytest.mark.parametrize("change", SURROUNDINGS.values(), ids=SURROUNDINGS)
def test_what_the_code_reads_is_refused_until_it_is_put_back(change, is_loaded, bundle, monkeypatch):
    model = served(bundle) if is_loaded else Reader()
    with monkeypatch.context() as patch:
        change(patch, model)
        with pytest.raises(HotblocksError, match=r"cannot be used.*Undo that"):
            (model if is_loaded else hotblocks.optimize(model, bundle=bundle))(tokens())
        assert not any(tensor.is_meta for tensor in (SETTINGS["kept"] or [])[-1:])
    assert_matches(hotblocks.optimize(model, bundle=bundle)(tokens()), Reader()(tokens()))


def test_a_change_is_found_at_a_shape_that_the_export_did_not_try(bundle, monkeypatch):
    monkeypatch.setitem(SETTINGS, "scale", 1.01)
    with pytest.raises(HotblocksError, match="differs from eager"):
        hotblocks.optimize(Reader(), bundle=bundle)(tokens(batch=4))


def test_eager_runs_once_for_each_shape(bundle, monkeypatch):
    model, runs, record = served(bundle), [], transcripts.record
    monkeypatch.setattr(transcripts, "record", lambda *given: runs.append(1) or record(*given))
    for seed, batch in enumerate((2, 3, 2, 3, 3)):
        assert_matches(model(x := tokens(batch=batch, seed=seed)), Reader()(x))
    assert len(runs) == 1


class Doubling(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {})) * 2 if func is torch.tanh else func(*args, **(kwargs or {}))


def test_a_function_mode_is_refused_and_a_default_device_is_not(bundle):
    model = served(bundle)
    with Doubling(), pytest.raises(HotblocksError, match="function mode Doubling"):
        model(tokens())
    with torch.device("cpu"):
        assert_matches(model(tokens()), Reader()(tokens()))


@pytest.mark.parametrize("memory", [None, "400B"])
def test_a_refused_model_keeps_its_dtype_and_its_place(memory, bundle):
    model = Reader().double()
    model.linear.bias.data[3] += 1
    model = hotblocks.optimize(model, memory="800B" if memory else None, compile=False)
    before = [(type(weight), weight.dtype) for weight in model.parameters()], dict(vars(model))
    with pytest.raises(HotblocksError, match=r"linear\.bias has other values"):
        hotblocks.optimize(model, bundle=bundle, dtype="fp32")
    assert ([(type(weight), weight.dtype) for weight in model.parameters()], vars(model)) == before
    assert_matches(hotblocks.optimize(Reader().double(), bundle=bundle, dtype="fp32")(tokens()), Reader()(tokens()))


class Branching(Stack):
    """It reads its input's values, so only its blocks can be graphs."""

    def forward(self, x):
        return super().forward(x if x.sum() > 0 else -x)


def test_a_block_that_is_called_directly_is_checked(tmp_path):
    with pytest.warns(HotblocksWarning, match="cut into its blocks"):
        bundle = hotblocks.export(Branching(), tmp_path, backend="onnx", args=(tokens(),))
    model = hotblocks.optimize(Branching(), bundle=bundle)
    for each in (model, copy.deepcopy(model)):
        assert_matches(each.blocks[1](tokens()), Branching().blocks[1](tokens()))
        each.blocks[1].gain = 2.0
        with pytest.raises(HotblocksError, match=r"blocks\.1\.gain was 1\.0"):
            each.blocks[1](tokens())
        each.blocks[1].gain = 1.0
        each.blocks[1].linear.weight.data[3, 4] += 1
        with pytest.raises(HotblocksError, match=r"blocks\.1\.linear\.weight has other values"):
            each.blocks[1](tokens())


def stock():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.SiLU()).eval()


def test_library_code_needs_no_eager_run_unless_it_is_patched(tmp_path, monkeypatch):
    bundle, want = hotblocks.export(stock(), tmp_path, backend="onnx", args=(tokens(),)), stock()(tokens())
    with monkeypatch.context() as patch:
        patch.setattr(transcripts, "record", lambda *_: pytest.fail("ran eager"))
        assert_matches(hotblocks.optimize(stock(), bundle=bundle)(tokens()), want)
    monkeypatch.setattr(nn.functional, "silu", lambda x, inplace: x)
    with pytest.raises(HotblocksError, match="differs from eager"):
        hotblocks.optimize(stock(), bundle=bundle)(tokens())


def small_unet():
    """What the released bundle was made from, so it must never change."""
    blocks = {"down_block_types": ["AttnDownBlock2D"], "up_block_types": ["UpBlock2D"], "mid_block_type": None}
    model = UNet2DModel(**blocks, block_out_channels=[4], norm_num_groups=2, layers_per_block=1, attention_head_dim=4)
    for at, weight in enumerate(model.parameters()):
        weight.copy_(((torch.arange(weight.numel()) * 7 + at) % 17 - 8).view(weight.shape) / 16)
    return model.eval()


@pytest.mark.filterwarnings("ignore:The bundle was made with:hotblocks.HotblocksWarning")
def test_a_released_bundle_of_a_unet_opens_and_is_held_to_what_it_did_not_record():
    model = hotblocks.optimize(small_unet(), bundle=RELEASED / "format-1-unet")
    for batch in (1, 3):
        call = torch.rand(batch, 3, 8, 8), torch.tensor(7)
        assert_matches(model(*call).sample, small_unet()(*call).sample)
    assert [record.source for record in hotblocks.report(model).graphs] == ["bundle"]
    assert not hotblocks.report(model).eager
    model = small_unet()
    model.down_blocks[0].attentions[0].processor.__class__ = type(
        "AttnProcessor2_0", (), {"__call__": lambda self, attn, hidden_states, **_: hidden_states}
    )
    with pytest.raises(HotblocksError, match="differs from eager"):
        hotblocks.optimize(model, bundle=RELEASED / "format-1-unet")(*call)
