"""What loading, planning and streaming ask of the driver."""

import copy
import gc
from queue import SimpleQueue

import diffusers
import pytest
import tiny_pipelines
import torch
from stand_in_gpu import counted, counts
from torch import nn
from toy_models import Stack, tokens

import hotblocks
from hotblocks.memory import capacity, uploads
from hotblocks.model.components import components_of

pytestmark = [pytest.mark.stand_in, pytest.mark.usefixtures("no_grad")]

MIB = 2**20
CARD = torch.device("cuda", 0)


def pin_only(monkeypatch, count):
    gc.collect()
    monkeypatch.setenv("STAND_IN_PIN_BYTES", str(counts()["pinned_bytes"] + count))


def leave_free(monkeypatch, mib):
    gc.collect()
    free, total = capacity.free_and_total(CARD)
    monkeypatch.setenv("STAND_IN_MIB", str((total - free) // MIB + mib))


def notes(model):
    return " ".join(hotblocks.report(model).notes)


def weights(model):
    return [weight for part in components_of(model).values() for weight in (*part.parameters(), *part.buffers())]


def assert_arrived(model, expected):
    for got, want in zip(weights(model), weights(expected), strict=True):
        assert (got.device, got.dtype, got.stride(), type(got)) == (CARD, want.dtype, want.stride(), type(want))
        assert torch.equal(got.cpu(), want)


@pytest.mark.parametrize("blocks", [0, 2, 5])
def test_a_host_that_pins_little_still_streams(monkeypatch, blocks):
    block = 4 * 256
    model, x = hotblocks.optimize(Stack(depth=9).cuda(), memory=f"{2 * block}B", compile=False), tokens().cuda()
    pin_only(monkeypatch, blocks * block)
    with counted() as found:
        model(x), model(x), hotblocks.setup.runtime.pagers_of({"": model})[0].release()
    used, unused = ("pinned_copies", "pageable_copies")[:: 1 if blocks else -1]
    assert found[used] >= 18 and not found[unused]
    assert "could not be pinned" in notes(model) and ("pageable" in notes(model)) == (not blocks)


def test_auto_leaves_out_graph_pools(monkeypatch):
    leave_free(monkeypatch, 4096)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        torch.empty(4000 * MIB, dtype=torch.uint8, device=CARD)[:8].zero_()
    assert capacity.free_and_total(CARD)[0] <= 96 * MIB
    model = nn.Sequential(*(nn.Sequential(nn.utils.skip_init(nn.Linear, 1024, 1024)) for _ in range(32))).eval()
    hotblocks.optimize(model, device="cuda", memory="auto", compile=False)
    assert model(torch.empty(1, 1024, device=CARD)).is_cuda
    assert hotblocks.api.plan_of(model).streams
    del graph
    assert capacity.free_and_total(CARD)[0] >= 4000 * MIB


def test_all_that_counts_as_free_can_be_had_at_once(monkeypatch):
    leave_free(monkeypatch, 1024)
    torch.empty(600 * MIB, dtype=torch.uint8, device=CARD)
    assert capacity.free_for(1000 * MIB, CARD) >= 1000 * MIB
    torch.empty(600 * MIB, dtype=torch.uint8, device=CARD)
    with counted() as found:
        assert capacity.free_for(100 * MIB, CARD) >= 100 * MIB
    assert not found["frees"]
    splitter = torch.empty(100 * MIB, dtype=torch.uint8, device=CARD)
    free, _ = capacity.free_and_total(CARD)
    assert 400 * MIB < free < 500 * MIB
    torch.empty(free - 2 * MIB, dtype=torch.uint8, device=splitter.device)


@pytest.mark.parametrize("dtype", ["fp32", pytest.param("bf16", marks=pytest.mark.slow)])
def test_load_brings_every_byte_through_pinned_memory(monkeypatch, saved, dtype):
    expected = hotblocks.load(saved("flux"), device="cpu", dtype=dtype, compile=False)
    monkeypatch.setenv("STAND_IN_KEEPS_BYTES", "1")
    gc.collect()
    with counted() as found:
        pipe = hotblocks.load(saved("flux"), device="cuda", dtype=dtype, compile=False)
    assert found["pinned_copies"] == len(weights(pipe)) > 300
    assert not found["pageable_copies"] and found["pinned_bytes"] == 0
    assert found["waits"] <= 2 * (len(components_of(pipe)) + 1)  # for the last copy, and before unpinning
    assert_arrived(pipe, expected)


def odd_weights():
    model = nn.Sequential(nn.Linear(300, 70), nn.Linear(300, 70), nn.Conv2d(3, 5, 3), nn.BatchNorm2d(5).bfloat16())
    model[1].weight = model[0].weight
    model[1].bias.data = torch.randn(75)[5:]
    model[2].to(memory_format=torch.channels_last)
    model.register_buffer("mask", torch.rand(7) > 0.5)
    model.register_buffer("turned", torch.randn(5, 9, dtype=torch.complex128).T)
    model.register_buffer("nothing", torch.empty(0, 3))
    return model.eval()


@pytest.mark.parametrize("how", ["optimize", "restore", "unpinned"])
def test_odd_weights_arrive(monkeypatch, how):
    monkeypatch.setenv("STAND_IN_KEEPS_BYTES", "1")
    monkeypatch.setattr(uploads, "_STAGE_BYTES", 4096)
    expected = copy.deepcopy(model := odd_weights())
    tied = model[0].weight
    if how == "unpinned":
        pin_only(monkeypatch, 0)
    with counted() as found:
        hotblocks.optimize(model, device="cuda", compile=False, memory="85600B" if how == "restore" else None)
        assert ("pageable" in notes(model)) == (how == "unpinned")
        assert how != "restore" or hotblocks.api.plan_of(model).streams
        hotblocks.restore(model)
    assert bool(found["pageable_copies"]) == (how == "unpinned")
    assert model[0].weight is model[1].weight is tied
    assert_arrived(model, expected)


def test_waits_do_not_grow_with_the_number_of_weights():
    for depth in (2, 100):
        model = Stack(depth=depth)
        gc.collect()
        with counted() as found:
            hotblocks.optimize(model, device="cuda", compile=False)
        assert (found["waits"], found["pageable_copies"], found["pinned_copies"]) == (2, 0, len(weights(model)))


def flux_step():
    model = tiny_pipelines.build("flux").transformer
    config = model.config
    shapes = {
        "hidden_states": (1, 16, config.in_channels),
        "encoder_hidden_states": (1, 8, config.joint_attention_dim),
        "pooled_projections": (1, config.pooled_projection_dim),
        "timestep": (1,),
        "img_ids": (16, 3),
        "txt_ids": (8, 3),
        **({"guidance": (1,)} if config.guidance_embeds else {}),
    }
    return model, {name: torch.empty(shape, device=CARD) for name, shape in shapes.items()}


@pytest.mark.parametrize("streams", [False, True])
def test_steady_steps_never_wait_allocate_or_copy_pageable_memory(streams):
    model, inputs = flux_step()
    memory = sum(weight.nbytes for weight in weights(model)) * 2 // 3 if streams else None
    hotblocks.optimize(model, device="cuda", backend="eager", memory=memory, strict=True)
    for _ in range(6):
        model(**inputs)
    gc.collect()
    with counted() as found:
        for _ in range(3):
            model(**inputs)
    assert not any(found[kind] for kind in ("waits", "pageable_copies", "copies_to_host", "mallocs", "frees")), found
    assert found["matrix_products"] and not hotblocks.report(model).eager
    assert bool(found["pinned_copies"]) == bool(hotblocks.report(model).bytes_moved_per_step) == streams


@pytest.mark.parametrize(("name", "expected"), [("flux", [0, 0, 0, 1, 1]), ("sd", [0, 1, 1, 1, 1])])
def test_the_step_cache_waits_only_to_decide(name, expected):
    pipe = tiny_pipelines.build(name)
    totals = SimpleQueue()  # The cache would take a list that a hook adds to for a setting.
    if name == "sd":
        pipe.scheduler = diffusers.DDIMScheduler.from_config(pipe.scheduler.config)
    hotblocks.optimize(pipe, device="cuda", compile=False, step_cache="fast")
    model = pipe.unet if name == "sd" else pipe.transformer
    model.register_forward_pre_hook(lambda *_: totals.put(counts()["waits"]))
    model.register_forward_hook(lambda *_: totals.put(counts()["waits"]))
    gc.collect()
    pipe(**tiny_pipelines.call_kwargs(name, num_inference_steps=5, output_type="latent"))
    assert [-totals.get_nowait() + totals.get_nowait() for _ in expected] == expected
