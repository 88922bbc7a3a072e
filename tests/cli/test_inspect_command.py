import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from inspected import fresh_dynamo  # noqa: F401

from hotblocks.cli import main

COMPILING = """\
import sys, torch

@torch.compile(backend="eager")
def halve(x):
    if "break" in sys.argv and x.sum() > 0:
        return x / 2
    return x + 1

print(halve(torch.ones(2)))
if "recompile" in sys.argv:
    halve(torch.ones(2, 2))
"""


@pytest.fixture
def inspect(tmp_path, monkeypatch, capfd):
    """The command in this process, which gets its own `__main__`, arguments and path back afterwards."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", sys.argv)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])

    def run(source, *words):
        Path("run.py").write_text(source)
        return main(["inspect", *words]), capfd.readouterr().err

    return run


def with_and_without(folder, *words):
    """Both at once, each in a process of its own."""
    paths = [os.path.abspath(path) for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    options = {"cwd": folder, "env": {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}, "text": True}
    started = [
        subprocess.Popen([sys.executable, *ours, *words], stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options)
        for ours in (["-m", "hotblocks", "inspect"], [])
    ]
    return [(*process.communicate(timeout=300), process.returncode) for process in started]


def report(folder=Path()):
    return json.loads((folder / "hotblocks-inspect" / "report.json").read_text())


@pytest.mark.parametrize(
    "ending", ["", "sys.exit(7)", "sys.exit('no data')", "raise ValueError('bad')", "def (", "signal.raise_signal(2)"]
)
def test_a_script_runs_as_python_runs_it(tmp_path, ending):
    (tmp_path / "my code").mkdir()
    (tmp_path / "my code" / "beside.py").write_text("NAME = 'beside'")
    source = f"""\
import atexit, os, pickle, signal, sys, beside
signal.signal(2, signal.default_int_handler)
class Thing: pass
print(__name__, __file__, __spec__, sys.argv, sys.path[0])
print(beside.NAME, 'torch' in sys.modules, 'caf\u00e9' == 'caf\\xe9')
atexit.register(lambda: print(type(pickle.loads(pickle.dumps(Thing())))))
os.chdir('my code')
{ending}
"""
    (tmp_path / "my code" / "run.py").write_text(source, encoding="utf-8-sig", newline="\r\n")
    (out, err, status), plain = with_and_without(tmp_path, "my code/run.py", "--help", "-o", "x y", "--", "--fail-on")
    assert (out, re.sub(r"(?m)^hotblocks: .*\n", "", err)) == plain[:2]
    assert status == (130 if "signal" in ending else plain[2])
    assert (tmp_path / "hotblocks-inspect" / "index.html").exists()
    assert bool(report(tmp_path)["crash"]) == (ending != "" and "exit" not in ending)


@pytest.mark.slow
def test_a_program_that_used_depyf_exits_quietly(tmp_path, stock_python):
    source = """\
import torch
from hotblocks import depyf

@torch.compile(backend="aot_eager")
def branch(a, b):
    x = a / (torch.abs(a) + 1)
    if b.sum() < 0:
        b = b * -1
    return x * b

with depyf.prepare_debug("dumps"):
    branch(torch.ones(2), torch.ones(2)), branch(torch.ones(2), -torch.ones(2))
    branch(torch.ones(2, requires_grad=True), torch.ones(2)).sum().backward()
"""
    (tmp_path / "run.py").write_text(source)
    done = subprocess.run([sys.executable, "run.py"], cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.slow
def test_the_scripts_own_logging_and_settings_keep_working(tmp_path):
    setup = """\
import logging, os, re
os.environ.update(TORCH_LOGS="recompiles", TORCH_TRACE=f"trace-{os.getpid()}")
logging.basicConfig(level=logging.INFO)
"""
    ending = """
print(dict(torch._dynamo.utils.counters["frames"]))
[trace] = os.scandir(os.environ["TORCH_TRACE"])
print(sorted(set(re.findall(r'{"(\\w+)": ', open(trace).read()))))
"""
    (tmp_path / "run.py").write_text(setup + COMPILING + ending)
    recorded, plain = with_and_without(tmp_path, "run.py", "break", "recompile")

    def without_times(err):
        return [re.sub(r"^\w\d{4} [\d:.]+ \d+ ", "", line) for line in err.splitlines() if line[:10] != "hotblocks:"]

    assert (recorded[0], recorded[2]) == (plain[0], 0), recorded[1]
    assert "dynamo_output_graph" in recorded[0]
    assert without_times(recorded[1]) == without_times(plain[1])
    assert "Recompiling function halve" in recorded[1]
    assert report(tmp_path)["counts"] == {"graphs": 4, "graph_breaks": 1, "recompiles": 2, "eager": 0}


@pytest.mark.parametrize(
    ("gate", "argument", "status"),
    [
        ("graph-break,recompile", "neither", 0),
        ("graph-break,recompile", "break", 3),
        ("Graph_Breaks, recompiles", "recompile", 3),
        ("recompile", "break", 0),
    ],
)
def test_fail_on_is_a_gate(inspect, gate, argument, status):
    outcome, err = inspect(COMPILING, "--fail-on", gate, "run.py", argument)
    assert outcome == status
    assert bool(re.search(rf"--fail-on: \S*{argument} at .*run\.py:\d", err)) == bool(status)


def test_the_scripts_own_failure_outranks_the_gate(inspect):
    assert inspect(COMPILING + "sys.exit(9)", "--fail-on", "graph-break", "run.py", "break")[0] == 9


def test_a_gate_that_could_not_listen_does_not_pass(inspect, monkeypatch):
    monkeypatch.setattr("hotblocks._torch.read_trace_record", None)
    status, err = inspect(COMPILING, "--fail-on", "graph-break", "run.py", "break")
    assert status == 3
    assert "incomplete" in err


def test_a_crash_is_explained_in_the_terminal_and_the_json(inspect):
    status, err = inspect(COMPILING.replace('"eager"', '"eager", fullgraph=True'), "run.py", "break")
    assert status == 1
    assert "hotblocks: data-dependent-shape" in err
    assert report()["crash"]["traceback"].splitlines()[1].startswith(f'  File "{Path("run.py").absolute()}"')


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["missing.py"], "Cannot read 'missing.py'"),
        (["python", "run.py"], "Leave out `python`"),
        (["."], "Name a Python file"),
        (["--fail-on", "slow", "run.py"], "--fail-on takes some of"),
        (["--fail-on", "", "run.py"], "--fail-on takes some of"),
        (["-o", "run.py", "run.py"], "is a file"),
        (["-o", "run.py/inside", "run.py"], "Cannot write"),
    ],
)
def test_bad_input_is_refused_before_the_script_runs(inspect, words, message):
    status, err = inspect("open('ran', 'w')", *words)
    [line] = err.splitlines()
    assert status == 2
    assert message in line
    assert os.listdir() == ["run.py"]
