"""One pipeline with everything on, used as a server would use it, holds no more at the end than near the start."""

import contextlib
import itertools
import os
import random
import threading

import pytest
import torch
from loras import make_lora, scaled
from marks import needs_a_real_gpu, slow
from simulated_gpu import SimulatedPool
from tiny_pipelines import build
from together import gauges
from together.check import conditions, same, tight_budget

import hotblocks
from hotblocks.runtime.accelerator import GRAPH_POOLS

CALLS, ROUND = 300, 30
STEP_CACHE = "1e9,warmup_steps=2"  # Of three steps, one runs directly, one is captured and one is skipped.
SIDES = range(8, 36, 4)


def flux():
    return build("flux", num_layers=4, num_single_layers=0)


def change_adapters(pipe, call, loras):
    """A round ends with none loaded. Names never repeat."""
    first, second = (f"{word}{call // ROUND}" for word in ("style", "subject"))
    match call % ROUND:
        case 3:
            pipe.load_lora_weights(dict(loras[0]), adapter_name=first)
        case 8:
            pipe.load_lora_weights(dict(loras[1]), adapter_name=second)
        case 11 | 14:
            pipe.set_adapters([first, second], [0.3 + call / CALLS, 0.5])
        case 17:
            pipe.delete_adapters(first)
        case 20:
            pipe.fuse_lora()
        case 22:
            pipe.unfuse_lora()
        case 25:
            pipe.unload_lora_weights()


def requests(calls):
    """No shape comes twice, but for the last of each round, so that readings are taken in the same state."""
    shapes = list(itertools.product(SIDES, SIDES, range(4, 12)))
    random.Random(0).shuffle(shapes)
    for call, shape in enumerate(shapes[:calls]):
        height, width, tokens = (20, 28, 13 + call % ROUND) if call % ROUND >= ROUND - 4 else shape
        yield {"prompt": f"{call} bears", "height": height, "width": width, "max_sequence_length": tokens}


def draw(pipe, call, request):
    generator = torch.Generator().manual_seed(call)
    scale = scaled("flux", 0.5 + call / CALLS)
    return pipe(**request, **scale, num_inference_steps=3, generator=generator, output_type="pt").images.cpu()


@pytest.mark.parametrize(("device", "calls"), [slow("cpu", CALLS), pytest.param("cuda", CALLS, marks=pytest.mark.gpu)])
def test_many_calls_with_changing_shapes_and_adapters(device, calls, tmp_path, monkeypatch, caplog):
    # Weights come by the CPU's real link, whose thread and files are among what could leak.
    monkeypatch.setitem(GRAPH_POOLS, "cpu", SimulatedPool)
    caplog.set_level("ERROR", "diffusers")  # pytest would keep each record
    caplog.set_level("ERROR", "transformers")
    loras = [make_lora(flux(), r"\.to_[qv]$"), make_lora(flux(), r"[12]\.attn\.to_v$", rank=8, seed=1)]
    lossy = {"device": device, "step_cache": STEP_CACHE, "quantize": "int8"}
    flux().save_pretrained(tmp_path)
    budget = tight_budget(hotblocks.optimize(flux(), compile=False, quantize="int8", device=device))
    backend = "eager" if device == "cpu" else "auto"
    with conditions(simulated_gpu=False):
        eager = hotblocks.optimize(flux(), compile=False, **lossy)
        pipe = hotblocks.load(
            tmp_path, dtype="fp32", memory=budget, cuda_graphs=True, backend=backend, strict=True, **lossy
        )
        pipe.set_progress_bar_config(disable=True)
        readings = []
        for call, request in enumerate(requests(calls)):
            change_adapters(pipe, call, loras)
            picture = draw(pipe, call, request)
            if call >= calls - ROUND or call < ROUND:
                change_adapters(eager, call, loras)
                if call % 3 == 0:
                    assert same([picture], [draw(eager, call, request)]), call
            if (call + 1) % ROUND == 0:
                readings.append(gauges.read())
        report = hotblocks.report(pipe)
        pipe(**request, num_inference_steps=1)  # The last step was skipped, so it fetched no weights.

    # The first round compiles, and the second finds every bounded cache full.
    assert gauges.growth(readings[1], readings[-1]) == {}
    assert len(readings) * ROUND == calls and len(report.graphs) == 3  # plain, with adapters, and with them fused
    assert report.peak_weight_bytes <= budget and hotblocks.report(pipe).bytes_moved_per_step
    assert report.cuda_graphs["evictions"] >= calls
    if device == "cuda":
        needs_a_real_gpu("values")
    assert report.step_cache["transformer"]["skipped"]


@pytest.mark.parametrize("gauge", ["Python objects", "bytes in tensors", "threads", "open files"])
def test_a_small_leak_is_seen(gauge):
    def start_thread():
        (thread := threading.Thread(target=done.wait)).start()
        cleanup.callback(thread.join)

    done, kept = threading.Event(), []
    leak, times = {
        "Python objects": (lambda: kept.append([]), CALLS - 2 * ROUND),
        "bytes in tensors": (lambda: kept.append(torch.zeros(32)), CALLS - 2 * ROUND),
        "threads": (start_thread, 1),
        "open files": (lambda: cleanup.enter_context(open(os.devnull)), 1),  # noqa: SIM115
    }[gauge]
    with contextlib.ExitStack() as cleanup:
        before = gauges.read()
        for _ in range(times):
            leak()
        cleanup.callback(done.set)
        assert gauge in gauges.growth(before, gauges.read())
