import csv
import json
import shlex
import sys
import threading
import time
from contextlib import suppress
from dataclasses import replace

import psutil
import pytest
import torch
from marks import needs_a_real_gpu, slow

from hotblocks import HotblocksError
from hotblocks.accuracy import relative_rmse
from hotblocks.bench.capacity import GIB, require_room
from hotblocks.bench.case import Case
from hotblocks.bench.reference import reference_gradients
from hotblocks.bench.results import Measurements, Results, Row
from hotblocks.bench.step import Step
from hotblocks.bench.subject import prepare
from hotblocks.bench.training import LOSS, Learner, distribute, loss_and_gradients
from hotblocks.bench.verdicts import judge, mismatches
from hotblocks.bench.workloads import WORKLOADS
from hotblocks.cli import main
from hotblocks.cli.compat import torchbench

TORCHBENCH = shlex.split(
    "bench --performance --cold-start-latency --training --amp --backend inductor --device cuda --print-memory "
    "--only=stable_diffusion_unet --ddp --multiprocess --batch_size=8 --disable-cudagraphs"
)
# Of a flag given twice the last counts.
ON_CPU = [*TORCHBENCH, "--device", "cpu", "--tiny"]
QUICK = ["--backend=eager", "--rounds=1", "--height=64", "--width=64"]


def swapped(words, **changes):
    return [f"--{changes[word[2:]]}" if word[2:] in changes else word for word in words]


def lines_of(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def workers():
    found = []
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            found += [child] * ("hotblocks.bench.worker" in child.cmdline())
    return found


def tiny(name, **settings):
    return Case(name, device="cpu", dtype="float32", tiny=True, training=True, height=32, width=32, **settings)


def learned(subject, rank=0):
    model = subject.build()
    return loss_and_gradients(Learner(model, subject.case, rank).learn(model, subject.step), model)


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("flags", [slow(QUICK, id="quick"), slow([], codegen=True, id="as typed")])
def test_torchbench_line_on_a_cpu(flags, tmp_path, capsys):
    assert main([*ON_CPU, *flags, "--output=speedup.csv"]) == 0
    out = capsys.readouterr().out
    [line] = lines_of(tmp_path / "speedup.csv")
    assert ", ".join(line) == (
        "dev, name, batch_size, speedup, abs_latency, compilation_latency, compression_ratio, eager_peak_mem, "
        "dynamo_peak_mem, calls_captured, unique_graphs, graph_breaks"
    )
    assert list(line.values())[:3] == ["cpu", "stable_diffusion_unet", "8"]
    assert list(line.values())[-3:] == ["5", "5", "0"]
    assert all(float(figure) > 0 for figure in list(line.values())[3:-1])
    assert "training, autocast to bfloat16, DDP, 2 ranks" in out and "memory: eager: " in out
    assert int(out.partition("DDP's buckets: ")[2].split()[2 + 1]) > 2
    assert float(out.split()[-1].removesuffix("x")) > 0
    assert not workers()


@pytest.mark.gpu
def test_torchbench_line_as_typed(capsys):
    needs_a_real_gpu("NCCL")
    assert main(TORCHBENCH) == 0
    assert float(capsys.readouterr().out.split()[-1].removesuffix("x")) > 0


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_torchbench_line_says_that_there_is_no_gpu(capsys):
    assert main(TORCHBENCH) == 2
    assert "This machine has no cuda device" in capsys.readouterr().err


@pytest.mark.slow
def test_gradients_of_two_ranks_are_averaged_and_pass(tmp_path, capsys):
    assert main([*swapped(ON_CPU, performance="accuracy"), *QUICK, "--output=a.json"]) == 0
    assert capsys.readouterr().out.endswith("cpu train stable_diffusion_unet pass\n")
    document = json.loads((tmp_path / "a.json").read_text())
    assert [document["settings"][name] for name in ("model", "amp", "ranks")] == ["sd2_unet", "bfloat16", 2]
    for row in document["rows"]:
        # The reference is the mean of two ranks' gradients, worked out in one process.
        assert 1e-4 < row["relative_rmse"] < 0.05
        assert row["ddp_buckets"] > 2 and row["warm_start_seconds"] is None


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's signals")
@pytest.mark.slow
def test_a_rank_that_dies_ends_its_peer(tmp_path, capsys):
    def kill_a_rank():
        """While the other waits for it to join."""
        for _ in range(6000):
            if len(found := workers()) == 4:
                peers = [each for each in found if each.environ()["HOTBLOCKS_BENCH_RANK"] == "1"]
                return next(each for each in peers if each.cmdline()[-2] == "hotblocks").kill()
            time.sleep(0.1)

    (killer := threading.Thread(target=kill_a_rank)).start()
    words = swapped(ON_CPU, performance="accuracy", training="inference")
    assert main([*words, *QUICK, "--output=accuracy.csv"]) == 1
    killer.join()
    out = capsys.readouterr().out
    assert "hotblocks: rank 1: its process was killed" in out and "1.00x" in out
    assert lines_of(tmp_path / "accuracy.csv") == [
        {"dev": "cpu", "name": "stable_diffusion_unet", "batch_size": "8", "accuracy": "OOM"}
    ]
    assert not workers()


def test_sd2_unet_is_as_large_as_the_real_one():
    model = WORKLOADS["sd2_unet"].skeleton(Case("sd2_unet"))
    assert sum(parameter.numel() for parameter in model.parameters()) == 865_910_724


@pytest.fixture
def one_rank():
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


@pytest.mark.parametrize("name", WORKLOADS)
def test_every_step_under_ddp_is_the_reference_s(name, one_rank):
    subject = prepare(tiny(name, ddp=True), ["eager"])
    model = subject.build()
    learner, wrapped = Learner(model, subject.case, 0), distribute(model, subject.case)
    *_, loss = (learner.learn(wrapped, subject.step) for _ in range(3))
    reference = reference_gradients(subject.build(), subject.step, torch.float32, ranks=1)
    assert len(reference) == 1 + len(list(model.parameters()))
    assert not mismatches(loss_and_gradients(loss, model), reference, reference)


@pytest.mark.parametrize("amp", [None, "bfloat16"])
def test_one_wrong_gradient_fails_however_small_they_all_are(amp):
    subject = prepare(tiny("sd_unet", amp=amp), ["eager"])
    eager, name = learned(subject), "the gradient of up_blocks.1.resnets.0.conv1.weight"
    outputs = {
        "eager": eager,
        "zeroed": {**eager, name: eager[name] * 0},
        "other loss": {**eager, LOSS: eager[LOSS] * 1.05},
        "not averaged": learned(subject, rank=1),
    }
    samples = {peer: Measurements() for peer in outputs}
    judge(subject, outputs, samples, print)
    assert [each.matches_eager for each in samples.values()] == [True, False, False, False]
    assert samples["zeroed"].note == f"1 of {len(eager)} tensors differ from eager's, the first {name}"
    faint = {part: tensor * 1e-6 for part, tensor in eager.items()}
    assert mismatches({**faint, name: faint[name] * 0}, faint, faint) == [name]


def test_one_rounding_in_a_timestep_passes():
    subject = prepare(tiny("flux"), ["eager"])
    nudged = {name: subject.step.kwargs[name] * (1 + 2**-23) for name in ("timestep", "guidance")}
    eager, other = learned(subject), learned(replace(subject, step=Step((), {**subject.step.kwargs, **nudged})))
    assert max(relative_rmse(other[name], eager[name]) for name in eager if "embedder" in name) > 5e-5
    assert not mismatches(other, eager, eager)


def test_gradients_ranks_and_activations_count_towards_a_refusal():
    model = WORKLOADS["sd_unet"].skeleton(Case("sd_unet"))
    case, peers = Case("sd_unet", device="cpu", dtype="float32", training=True, ddp=True), ["eager", "hotblocks"]
    require_room(model, case, peers, 22 * GIB)
    for changes in ({"ranks": 2}, {"batch": 8}):
        with pytest.raises(HotblocksError, match="GiB to hold eager, hotblocks at once"):
            require_room(model, replace(case, **changes), peers, 22 * GIB)


@pytest.mark.parametrize(
    ("eager", "ours", "verdict"),
    [
        ({}, {}, "pass"),
        ({}, {"matches_eager": False}, "fail_accuracy"),
        ({"matches_eager": False}, {}, "eager_two_runs_differ"),
        ({}, {"status": "failed", "note": "AssertionError"}, "fail_to_run"),
        ({"status": "failed", "note": "OutOfMemoryError: CUDA out of memory."}, {}, "OOM"),
    ],
)
def test_accuracy_lines_are_added_to_a_file(eager, ours, verdict, tmp_path):
    sound = {"status": "ok", "matches_eager": True}
    results = Results(
        {"device": "cuda:0", "batch": 2}, {}, [Row("eager", **sound | eager), Row("hotblocks", **sound | ours)]
    )
    path = tmp_path / "a.csv"
    path.write_bytes(b"\xef\xbb\xbfdev,name,batch_size,accuracy\r\ncpu,earlier,1,pass")
    torchbench.write_csv(results, path, {"accuracy": True, "model": "=x"})
    assert path.read_text() == f"\ufeffdev,name,batch_size,accuracy\ncpu,earlier,1,pass\ncuda,'=x,2,{verdict}\n"


def test_performance_columns_have_torchbench_s_units(tmp_path):
    eager = Row("eager", "ok", step_seconds=0.3, peak_memory_bytes=3 * 10**9)
    counts = {"cold_compiles": 2, "cold_cache_hits": 0, "compiled_blocks": 57, "eager_blocks": 0}
    ours = Row("hotblocks", "ok", "", 40.0, 4.0, step_seconds=0.2, peak_memory_bytes=2 * 10**9, **counts)
    results = Results({"device": "cpu", "batch": 1}, {}, [eager, ours])
    torchbench.write_csv(results, tmp_path / "a.csv", {"performance": True, "model": "flux"})
    [line] = lines_of(tmp_path / "a.csv")
    assert list(map(float, list(line.values())[3:])) == [1.5, 200, 4, 1.5, 3, 2, 57, 2, 0]
