"""What a steady step asks of the driver, on real diffusers classes."""

import json
import os
import subprocess
import sys
from dataclasses import replace

import peft
import pytest
import torch
from counts import CASES, columns, hollow_model, steady_step
from marks import slow
from stand_in_gpu import counted

import hotblocks
from hotblocks.bench.peers import PEERS
from hotblocks.bench.workloads import WORKLOADS

pytestmark = [pytest.mark.stand_in, pytest.mark.filterwarnings("error::hotblocks.HotblocksWarning")]
FLUX = CASES["flux"]  # at its real width, with two double and four single blocks
UNET = replace(CASES["sd_unet"], tiny=True, layers=None, model_width=None, height=64, width=64)


def optimized(case, **options):
    return hotblocks.optimize(hollow_model(case), **{"backend": "eager", "strict": True, **options})


@pytest.mark.parametrize(("side", "replays"), [(256, 6), (1024, 0)])
def test_flux_gets_graphs_where_launches_outlast_the_work(side, replays):
    case = replace(FLUX, height=side, width=side)
    assert steady_step(optimized(case), case)["replays"] == replays


@pytest.mark.parametrize("workload", ["flux", "qwen_image"])
def test_copies_between_graphs_do_not_grow_with_depth(workload):
    def extra_copies(layers):
        case = replace(CASES[workload], layers=layers)
        found = steady_step(model := optimized(case, cuda_graphs=True), case)
        assert hotblocks.report(model).cuda_graphs["captures"] == found["replays"] >= layers
        return found["device_copies"]

    # Two streams, the time and two rotary tables go in, and two streams come out.
    assert extra_copies(2) == extra_copies(4) <= 7 + 2


@pytest.mark.parametrize("cuda_graphs", [False, True])
def test_lora_factors_are_copied_only_after_a_change(cuda_graphs):
    model = hollow_model(FLUX)
    peft.inject_adapter_in_model(peft.LoraConfig(r=4, target_modules=["to_q", "to_v"]), model)
    hotblocks.optimize(model.eval(), backend="eager", strict=True, cuda_graphs=cuda_graphs)
    copies, copy_all = [], hotblocks._torch.copy_all
    steady_step(model, FLUX)
    with pytest.MonkeyPatch.context() as patch, counted() as found:
        patch.setattr(hotblocks._torch, "copy_all", lambda to, values: (copies.append(len(to)), copy_all(to, values)))
        steady_step(model, FLUX)
        assert copies == []
        model.transformer_blocks[1].attn.to_v.lora_B["default"].weight.data.mul_(2)
        steady_step(model, FLUX)
        assert copies == [4]
    assert found["captures"] == 0


def test_convolution_weights_are_channels_last_until_they_are_restored():
    model = hotblocks.optimize(hollow_model(UNET))
    assert model.conv_out.weight.is_contiguous(memory_format=torch.channels_last)
    assert all(weight.is_contiguous() for weight in hotblocks.restore(model.train()).parameters())


def test_a_loaded_unet_is_channels_last_too_and_a_loras_factors_are_not(saved, tmp_path):
    unet = hotblocks.load(saved("sd"), device="cuda").unet
    assert not unet.conv_out.weight.is_contiguous()
    unet.add_adapter(peft.LoraConfig(r=2, target_modules=["conv1"]))
    hotblocks.optimize(unet.eval()).save_lora_adapter(tmp_path)
    assert not unet.conv_out.weight.is_contiguous()


@pytest.mark.parametrize("why", ["training", "shared", "foreign"])
def test_convolution_weights_stay_as_they_are_where_other_code_relies_on_them(why):
    class Layer(torch.nn.Module): ...

    model = hollow_model(UNET).train(why == "training")
    held = model.state_dict() if why == "shared" else None
    model.extra = Layer() if why == "foreign" else None
    assert all(weight.is_contiguous() for weight in hotblocks.optimize(model).parameters())
    assert held is None or held["conv_in.weight"].data_ptr() == model.conv_in.weight.data_ptr()


@pytest.mark.slow
@pytest.mark.codegen
def test_a_unet_runs_no_more_kernels_than_under_torch_compile():
    ours, theirs = (
        columns(steady_step(PEERS[name].apply(hollow_model(UNET), UNET), UNET)) for name in ("hotblocks", "compile")
    )
    assert 0 < ours["Triton kernels"] <= theirs["Triton kernels"]
    assert ours["cuBLAS, cuDNN"] == theirs["cuBLAS, cuDNN"]
    assert WORKLOADS[UNET.model].step(UNET).run(hotblocks.optimize(hollow_model(UNET)))[0].is_contiguous()


START = """
import json, sys, torch, triton, hotblocks
from stand_in_gpu import counted
from torch import nn

built = []
triton.knobs.compilation.listener = lambda cache_hit, **_: built.append(not cache_hit)
blocks = [nn.Sequential(nn.LayerNorm(4096), nn.Linear(4096, 4096, bias=False), nn.GELU()) for _ in range(2)]
model = hotblocks.optimize(nn.Sequential(*blocks).eval(), device="cuda", strict=True, mode=sys.argv[1])
with counted() as found, torch.no_grad():
    model(torch.empty(1, 64, 4096, device="cuda"))
print(json.dumps([hotblocks.report(model).compiles, any(built), found["timings"] > 0, found["triton_kernels"] > 0]))
"""


@pytest.mark.codegen
@pytest.mark.parametrize("mode", ["default", slow("max-autotune")])
def test_the_store_alone_is_enough_for_a_warm_start(store, tmp_path, mode):
    inherited = {name: value for name, value in os.environ.items() if name != "TRITON_CACHE_DIR"}

    def start(name):
        folders = dict.fromkeys(["TORCHINDUCTOR_CACHE_DIR", "TRITON_HOME"], str(tmp_path / name))
        done = subprocess.run(
            [sys.executable, "-c", START, mode], env={**inherited, **folders}, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout), done.stderr

    assert start("cold")[0] == [1, True, True, True]
    (tmp_path / "cold").rename(tmp_path / "gone")
    figures, noise = start("warm")
    assert figures == [0, False, False, True]
    assert "Traceback" not in noise and "cubin" not in noise and not (tmp_path / "cold").exists()
