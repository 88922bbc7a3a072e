"""One picture on several ranks: real processes, with gloo on loopback."""

import json
import os
import re
import socket
import subprocess
import sys

import imageio.v2 as imageio
import numpy as np
import pytest
import tiny_pipelines
import torch
from command_line import assert_same, command, plain  # noqa: F401
from every_model import RECIPES
from marks import selected, slow
from rank_cases import CASES
from rank_launch import environment, error_lines, finish, torchrun

import hotblocks
from hotblocks import HotblocksError, HotblocksWarning, launch
from hotblocks.parallel import context, devices, processors

ONE_RANK = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}


@pytest.fixture
def one_rank(monkeypatch):
    for name, value in ONE_RANK.items():
        monkeypatch.setenv(name, value)


@pytest.fixture(scope="module")
def two_ranks(request, tmp_path_factory):
    cases = selected(request, "two_ranks", "case")
    return torchrun("-m", "rank_cases", tmp_path_factory.mktemp("ranks"), *cases, seconds=900)


SLOW_CASES = {
    "every_model_with_a_plan_matches_or_is_refused",
    "ranks_that_take_different_paths_stay_in_step",
    "wan_is_split_streamed_cached_quantised_and_adapted",
}


@pytest.mark.parametrize("case", [slow(case) if case in SLOW_CASES else case for case in CASES])
def test_on_two_ranks(two_ranks, case):
    status, out, err = two_ranks
    assert status == 0 and f"{case}: passed" in out, out + err


def split_by_torchrun(model, folder, *flags):
    words = ["-m", "hotblocks", "generate", model, "--prompt", "a fox", "--steps", 2, "--seed", 3, "--dtype", "fp32"]
    words += ["--parallel", "context", "--strict", "--json", "--output", folder, *flags]
    status, out, err = torchrun(*words, seconds=900, HOTBLOCKS_CACHE=str(folder / "store"))
    assert status == 0, err
    assert err.count("Denoising 2/2") == 1
    return json.loads(out)


@pytest.mark.codegen
@pytest.mark.slow
def test_generated_code_is_compiled_once_and_makes_the_one_rank_picture(tmp_path):
    # With no single blocks there is one graph. 28x20 is 35 tokens.
    pipe = tiny_pipelines.build("flux")
    pipe.transformer = type(pipe.transformer).from_config(pipe.transformer.config, num_single_layers=0).eval()
    pipe.save_pretrained(tmp_path / "flux")
    flags = ["--device", "cpu", "--height", 28, "--width", 20, "--memory", "400KiB"]
    outcome = split_by_torchrun(tmp_path / "flux", tmp_path, *flags)
    [file] = outcome["files"]
    assert_same(imageio.imread(file), plain(pipe, 3, prompt="a fox", height=28, width=20)[0])
    graphs = [
        (graph["source"], graph["backend"], graph["blocks"]) for own in outcome["ranks"] for graph in own["graphs"]
    ]
    assert sorted(graphs) == [("compiled", "aoti", 4), ("store", "aoti", 4)]
    assert all(own["bytes_moved_per_step"] for own in outcome["ranks"])


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_two_gpus_share_their_graphs_and_make_the_one_gpu_picture(saved, tmp_path):
    outcome = split_by_torchrun(saved("flux"), tmp_path, "--device", "cuda", "--height", 28, "--width", 20)
    want = plain(tiny_pipelines.build("flux").to("cuda"), 3, prompt="a fox", height=28, width=20)[0]
    assert_same(imageio.imread(outcome["files"][0]), want)
    assert sum(own["compiles"] for own in outcome["ranks"]) == 2


def test_bad_input_under_torchrun_is_one_message(tmp_path):
    words = ["generate", "flux", "--parallel", "data", "--prompts", tmp_path / "absent.txt"]
    status, out, err = torchrun("-m", "hotblocks", *words)
    [line] = error_lines(err)
    assert status and out == "" and line.startswith("error: Cannot read --prompts")
    assert not re.search(r'File ".*hotblocks/', err)


@pytest.mark.slow
def test_one_ranks_error_is_printed_once_and_ends_the_busy_one():
    status, _, err = torchrun("-m", "rank_fates", "fails")
    assert status and error_lines(err) == ["error: rank 1: Out of luck."]


def test_ranks_end_when_torchrun_is_killed():
    _, _, err = torchrun("-m", "rank_fates", "loses torchrun")
    assert error_lines(err) == ["error: torchrun has gone, so its ranks stop too."]


@pytest.fixture
def start_ranks():
    """With no torchrun to end the survivors, as there is none across machines."""
    processes = []

    def start(fate, count):
        with socket.create_server(("127.0.0.1", 0)) as free:
            job = {**ONE_RANK, "WORLD_SIZE": str(count), "MASTER_PORT": str(free.getsockname()[1])}
        for rank in range(count):
            settings = environment(**{**job, "RANK": str(rank)}, HOTBLOCKS_RANK_TIMEOUT="8")
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
            processes.append(subprocess.Popen([sys.executable, "-m", "rank_fates", fate], env=settings, **pipes))
        return processes

    yield start
    for process in processes:
        process.kill()
        process.communicate()


@pytest.mark.slow
def test_three_ranks_attend_as_one_and_end_when_one_goes_silent(start_ranks):
    (status, out, err), (other_status, other_out, other_err) = (finish(p) for p in start_ranks("freezes", 3)[:2])
    assert out == other_out == "matched\n"
    assert (status, other_status) == (2, 2)
    assert "Rank 2 has given no sign of life for 8 s" in error_lines(err)[0]
    assert len(error_lines(err + other_err)) == 1


def test_a_rank_that_dies_ends_the_other(start_ranks):
    status, _, err = finish(start_ranks("dies", 2)[0])
    assert status and "HotblocksError: Another rank has stopped" in err


def test_a_rank_that_raises_ends_the_other(start_ranks):
    status, _, err = finish(start_ranks("raises", 2)[0])
    assert status == 2 and error_lines(err) == ["error: rank 1 stopped with KeyError: 'a bug'"]


@pytest.mark.parametrize("parallel", ["context", "data"])
def test_without_torchrun_it_says_how_to_start(parallel):
    with pytest.raises(HotblocksError, match="torchrun --nproc-per-node"):
        hotblocks.optimize(torch.nn.Linear(2, 2), parallel=parallel)


def test_one_rank_warns_and_runs_whole(one_rank):
    pipe, keywords = tiny_pipelines.build("wan"), lambda: tiny_pipelines.call_kwargs("wan")
    want = pipe(**keywords()).frames
    with pytest.warns(HotblocksWarning, match="only one rank") as caught:
        hotblocks.optimize(pipe, parallel="context", compile=False)
    assert len(caught) == 1
    np.testing.assert_array_equal(pipe(**keywords()).frames, want)


def test_a_model_with_no_plan_is_refused_by_name(one_rank, command, saved):  # noqa: F811
    message = "no context-parallel plan for UNet2DConditionModel"
    assert message in command.error("sd", "--prompt", "a fox", "--parallel", "context")
    with pytest.raises(HotblocksError, match=message):
        hotblocks.load(saved("sd"), parallel="context")
    with pytest.raises(HotblocksError, match=message):
        hotblocks.optimize(pipe := tiny_pipelines.build("sd"), parallel="context")
    assert "forward" not in vars(pipe.unet)


def test_a_controlnet_is_refused_by_name(one_rank):
    pipe = tiny_pipelines.build("flux")
    pipe.controlnet = next(each for each in RECIPES.values() if each.class_name == "FluxControlNetModel").build()
    with pytest.raises(HotblocksError, match="no context-parallel plan for FluxControlNetModel"):
        hotblocks.optimize(pipe, parallel="context")


@pytest.mark.parametrize("text", ["soon", "0", "nan", "1e9"])
def test_a_bad_timeout_is_refused(monkeypatch, text):
    monkeypatch.setenv("HOTBLOCKS_RANK_TIMEOUT", text)
    with pytest.raises(HotblocksError, match="HOTBLOCKS_RANK_TIMEOUT"):
        launch.timeout()


def test_each_rank_takes_its_own_gpu(monkeypatch):
    chosen = []
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    monkeypatch.setattr(torch.cuda, "set_device", chosen.append)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,7")
    monkeypatch.setenv("LOCAL_RANK", "3")
    first = torch.device("cuda:0")
    with pytest.raises(HotblocksError, match="--nproc-per-node 3"):
        devices.own_device(first, was_named=False)
    monkeypatch.setenv("LOCAL_RANK", "1")
    with pytest.raises(HotblocksError, match="cannot be cuda:0"):
        devices.own_device(first, was_named=True)
    assert devices.own_device(first, was_named=False) == torch.device("cuda:1")
    devices.list_own_gpu_first()
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "5,7,4"
    assert devices.own_device(first, was_named=False) == first
    assert chosen == [1, 0]


def test_a_processor_with_a_config_of_its_own_still_spans_the_ranks():
    model = tiny_pipelines.build("flux").transformer
    processor = model.transformer_blocks[0].attn.processor
    processor._parallel_config = None
    processors.install(model)
    assert processor._parallel_config is not None
    processors.uninstall(model)
    assert processor._parallel_config is None


def test_an_input_that_needs_gradients_is_refused():
    model = tiny_pipelines.build("flux").transformer.requires_grad_(False)
    context.install(model)
    with pytest.raises(HotblocksError, match="is for inference"):
        model(torch.zeros(1, 4, 4, requires_grad=True))
