import contextvars
import csv
import shlex
import sys
import tempfile
import time
import types
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from marks import needs_a_real_gpu
from torch._inductor import config as inductor_config

from hotblocks import HotblocksError, _torch
from hotblocks.accuracy import relative_rmse
from hotblocks.bench import measure as measuring
from hotblocks.bench.capacity import GIB, split_into_batches
from hotblocks.bench.case import Case
from hotblocks.bench.peers import PEERS
from hotblocks.bench.processes import wait_until_idle
from hotblocks.bench.results import Measurements, Results, summarise
from hotblocks.bench.step import Step, flatten
from hotblocks.bench.subject import prepare
from hotblocks.bench.workloads import WORKLOADS
from hotblocks.cli import main
from hotblocks.cli.compat.input_shapes import DTYPES, parse_inputs

PERF_RUN = shlex.split(
    'bench --model_torch sd_unet --precision fp16 --inputs="(1, 4, 64, 64);(1);(1, 1, 768)" --batch_size 1 --truncate '
    "--backends dynamo --report output.csv"
)
CASE = Case("sd_unet", device="cpu", dtype="float32")


class Small(torch.nn.Module):
    """It takes a keyword and a constant, and gives two outputs."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = torch.nn.Conv2d(32, 32, 3)

    def forward(self, image, *, shift, scale):
        features = self.layer(image)
        return features * scale, (features + shift).relu()


STEP = Step(
    (torch.randn(1, 32, 32, 32, generator=torch.Generator().manual_seed(0)),), {"scale": 2.0, "shift": torch.tensor(1)}
)


def timed(*seconds, batch=0):
    steps = [{"seconds": value, "peak_bytes": 1, "memory_method": "RSS"} for value in seconds]
    return Measurements(cold={"seconds": 30.0}, steps=steps, batch=batch, matches_eager=True)


def report():
    with open("output.csv", newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


@pytest.fixture
def cpu_without_half(monkeypatch):
    monkeypatch.setattr(_torch, "cpu_computes_in", lambda dtype: False)


@pytest.fixture
def measured(monkeypatch):
    """The cases that reach `measure`, which answers with made-up times."""
    cases = []

    def measure(case, peers, rounds, say, **method):
        cases.append((case := measuring.resolve_case(case, say), peers, rounds))
        rows = summarise({name: timed(0.1, 0.2, 0.6) for name in ("eager", *peers.split(","))})
        settings = {**vars(case), "weights": "seeded random", "parameters": 1, "rounds": rounds}
        return Results(settings, measuring.describe_machine("cpu"), rows)

    monkeypatch.setattr(measuring, "measure", measure)
    return cases


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_perf_run_line_says_that_it_needs_a_gpu(tmp_path, capsys):
    assert main(PERF_RUN) == 2
    assert "dynamo is TensorRT, which needs an NVIDIA GPU" in capsys.readouterr().err
    assert not (tmp_path / "output.csv").exists()


@pytest.mark.gpu
def test_perf_run_line_as_typed():
    needs_a_real_gpu("TensorRT")
    pytest.importorskip("torch_tensorrt")
    assert main(PERF_RUN) == 0
    assert [(line["Backend"], line["Precision"], line["matches_eager"]) for line in report()] == [
        ("dynamo", "fp16", "True")
    ]


@pytest.mark.slow
def test_perf_run_line_on_a_cpu_keeps_the_rows_that_ran(cpu_without_half, monkeypatch, capsys):
    monkeypatch.setattr("hotblocks.bench.subject.free_bytes", lambda device: 2 * GIB)  # room for two workers
    flags = ["--backends=torch,onnx,dynamo,openvino", "--device=cpu", "--tiny", "--iterations=2"]
    assert main([*PERF_RUN, *flags]) == 1
    lines = report()
    assert ", ".join(list(lines[0])[:11]) == (
        ", model_name, Backend, Precision, Batch size, Median(FPS), Mean(FPS), Median-Latency(ms), Mean-Latency(ms), "
        "Latency-StdDev(ms), Compile Time(s)"
    )
    assert [line["Backend"] for line in lines] == ["torch", "onnx", "dynamo", "openvino"]
    failed = lines.pop(2)
    assert (failed["status"], failed["Median(FPS)"]) == ("failed", "") and "needs an NVIDIA GPU" in failed["note"]
    for line in lines:
        assert (line["Precision"], line["requested_precision"], line["matches_eager"]) == ("fp32", "fp16", "True")
        assert float(line["relative_rmse"]) < 1e-5 and float(line["Median-Latency(ms)"]) > 0
    assert ["not interleaved" in line["note"] for line in lines] == [False, False, True]
    assert "every row runs in float32 and is reported as fp32" in capsys.readouterr().err


def test_report_has_a_line_for_each_precision_and_back_end(measured, monkeypatch):
    monkeypatch.setattr(_torch, "cpu_computes_in", lambda dtype: dtype == torch.bfloat16)
    words = ["bench", "--model_torch=sd2.1_unet", "--precision=bf16, fp32,half", "--batch_size=6", "--device=cpu"]
    for _ in range(2):  # the second report replaces the first
        assert main([*words, "--backends=inductor,torch", "--report=output.csv"]) == 0
    assert [(case.model, case.dtype, peers, rounds) for case, peers, rounds in measured[:2]] == [
        ("sd2_unet", dtype, "hotblocks-inductor,eager", 20) for dtype in ("bfloat16", "float32")
    ]
    lines = report()
    assert [line[""] for line in lines] == list("012345")
    assert [line["Precision"] for line in lines[::2]] == ["bf16", "fp32", "fp32"]
    figures = list(map(float, list(lines[0].values())[4:11]))
    assert figures == pytest.approx([6, 30, 100 / 3, 200, 300, 216.025, 29.8], rel=1e-5)
    assert (lines[1]["model_name"], lines[1]["Compile Time(s)"]) == ("sd2.1_unet", "")


def test_a_precision_that_is_refused_keeps_those_before_it(measured, monkeypatch):
    def measure(case, *rest, works=measuring.measure, **method):
        prepare(case, ["eager"])
        return works(case, *rest, **method)

    monkeypatch.setattr(measuring, "measure", measure)
    monkeypatch.setattr(_torch, "cpu_computes_in", lambda dtype: True)
    words = ["bench", "sd_unet", "--tiny", "--device=cpu", "--inputs=(1,4,8,8)@bf16;(1);(1,1,768)", "--backends=torch"]
    assert main([*words, "--precision=bf16,fp32", "--report=output.csv"]) == 1
    assert [(line["Precision"], line["status"]) for line in report()] == [("bf16", "ok"), ("fp32", "failed")]
    assert "does not suit a model in float32" in report()[1]["note"]


@pytest.mark.parametrize("flag", ["--no-compile", "--no-strict"])
def test_a_back_end_s_line_cannot_be_eager(flag, measured, capsys):
    assert main(["bench", "sd_unet", "--backends=onnx", flag]) == 2
    assert f"With {flag}, eager's time" in capsys.readouterr().err


@pytest.mark.parametrize(("start", "end"), [(b"", b"\n"), (b"\xef\xbb\xbf", b"")])
def test_a_file_that_torchbench_wrote_keeps_all_that_it_has(start, end, measured, tmp_path):
    theirs = start + b"dev,name,batch_size,accuracy,calls_captured\ncuda,resnet50,4,pass,-1"
    (tmp_path / "output.csv").write_bytes(theirs + end)
    assert main(["bench", "--accuracy", "--only=sd_unet", "-d", "cpu", "--output=output.csv"]) == 0
    assert (tmp_path / "output.csv").read_bytes() == theirs + b"\r\ncpu,sd_unet,1,pass\r\n"


def test_dtype_is_taken_at_its_word_and_all_suits_the_device(measured, cpu_without_half):
    assert main(["bench", "--model_torch=sd_unet", "--dtype=fp16", "--device=cpu", "--inputs=(3,4,8,8)"]) == 0
    [(case, peers, _)] = measured
    assert (case.dtype, case.batch) == ("float16", 3)
    assert peers == "eager,hotblocks-inductor,hotblocks-aoti,hotblocks-onnx,hotblocks-openvino"
    for name in ("onnx", "hotblocks-onnx", "openvino", "hotblocks-openvino"):
        assert "would not compute in float16" in PEERS[name].why_unable(case)


def test_tensorrt_s_flags_reach_it(measured, monkeypatch):
    flags = ["--backends=torch,dynamo", "--device=cpu", "--min_block_size=7", "--optimization_level=0"]
    main([*PERF_RUN, *flags])
    [(case, _, _)] = measured
    expected, calls = {"min_block_size": 7, "optimization_level": 0, "truncate_double": True}, []

    def compile(program, arg_inputs, device=None, **keywords):
        calls.append(keywords)
        return program.module()

    stand_in = types.SimpleNamespace(dynamo=types.SimpleNamespace(compile=compile), Input=dict)
    monkeypatch.setitem(sys.modules, "torch_tensorrt", stand_in)
    monkeypatch.setattr("hotblocks.compiler.backends.tensorrt.why_unusable", lambda device: None)
    for name in ("tensorrt", "hotblocks-tensorrt"):
        output = contextvars.copy_context().run(lambda name=name: STEP.run(PEERS[name].apply(Small(), case)))
        torch.testing.assert_close(flatten(output), flatten(STEP.run(Small())))
    assert calls == [expected, expected]


@pytest.mark.parametrize(
    "name", ["onnx", "openvino", pytest.param("aoti", marks=[pytest.mark.codegen, pytest.mark.slow])]
)
def test_an_engine_by_hand_computes_in_float32_and_then_rests(name, request):
    threads = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(threads))
    torch.set_num_threads(2)
    call = PEERS[name].apply(Small(), CASE)
    warm = PEERS[name].apply(torch.nn.Identity(), CASE)  # which can only load what the first one wrote
    expected = flatten(STEP.run(Small()))
    for each in (call, warm):
        with inductor_config.patch({"aot_inductor.precompile_headers": False}):  # slow, for one graph
            assert relative_rmse(flatten(STEP.run(each)), expected) < 1e-5  # bfloat16 would give 1e-3
    wait_until_idle(helpers=False)
    before = time.process_time()
    time.sleep(0.2)
    assert time.process_time() - before < 0.02


def test_each_engine_is_compared_with_itself_by_hand_within_a_batch():
    samples = {"eager": timed(4, 4), "onnx": timed(2, 1), "hotblocks-onnx": timed(4, 2), "openvino": timed(1, 1)}
    rows = summarise({**samples, "hotblocks-openvino": timed(1, 1, batch=1)})
    assert [row.speedup_over_by_hand for row in rows] == [None, None, 0.5, None, None]
    assert [row.speedup_over_eager for row in rows] == [1, 3, 1.5, 4, None]


def test_back_ends_that_do_not_fit_together_take_batches():
    peers = ["eager", "hotblocks-inductor", "hotblocks-onnx", "hotblocks-openvino"]
    model = WORKLOADS["sd_unet"].skeleton(CASE)
    assert split_into_batches(model, CASE, peers, 80 * GIB) == [peers]
    assert split_into_batches(model, CASE, peers, 20 * GIB) == [peers[:3], peers[3:]]


def test_inputs_become_the_step():
    inputs = parse_inputs("(2, 4, 8, 8)@bf16;(1);(2, 1, 768)")
    subject = prepare(replace(CASE, dtype="bfloat16", tiny=True, inputs=inputs), ["eager"])
    assert [(tuple(tensor.shape), tensor.dtype) for tensor in subject.step.args] == [
        ((2, 4, 8, 8), torch.bfloat16),
        ((1,), torch.float32),
        ((2, 1, 768), torch.bfloat16),
    ]
    assert subject.step.run(subject.build())[0].isfinite().all() and subject.case.height is None


@given(
    st.lists(
        st.tuples(st.lists(st.integers(1, 30), min_size=1, max_size=4), st.sampled_from([None, *DTYPES])),
        min_size=1,
        max_size=4,
    ),
    st.sampled_from(["", " ", "\t"]),
    st.sampled_from(["", ","]),
)
def test_inputs_are_read_however_they_are_spaced(inputs, space, comma):
    parts = [
        f"({space}{f',{space}'.join(map(str, shape))}{comma}){f'{space}@{name}' * bool(name)}" for shape, name in inputs
    ]
    text = f"{space};{space}".join(parts) + ";" * len(comma)
    assert (
        parse_inputs(text)
        == parse_inputs(text.upper())
        == tuple((tuple(shape), DTYPES.get(name)) for shape, name in inputs)
    )


@pytest.mark.parametrize(
    ("text", "fix"),
    [
        ("__import__('os').getcwd()", "not a shape"),
        *((text, "not a shape") for text in ("", "()", "(1 2)", "(-1, 4)", "(1.5)", "(2**40)", "(1);;(1)", "1,4")),
        ("(1, 0)", "at least 1"),
        ("(1,1,1,1,1,1,1)", "up to 6 sizes"),
        ("(1)@fp8", "fp32, fp16, half"),
        ("(99999, 99999)", "smaller shapes"),
        pytest.param("(1);" * 17, "up to 16 shapes", id="many"),
        pytest.param(f"({'9' * 5000})", "2000 characters", id="long"),
    ],
)
def test_bad_inputs(text, fix):
    with pytest.raises(HotblocksError, match=fix):
        parse_inputs(text)
