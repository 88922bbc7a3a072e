"""What the GPU targets would run, read with `make -n`. `make stand-in` runs it."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from hotblocks.bench.budget.peers import choose_budget_peers
from hotblocks.bench.peers import choose_peers
from hotblocks.bench.workloads import WORKLOADS
from hotblocks.cli import main

TESTS = Path(__file__).parents[1]
pytestmark = pytest.mark.skipif(not shutil.which("make"), reason="needs make")


def recipes(target):
    command = ["make", "-n", target, "PYTHON=python"]
    # An outer make hands its own variables down through the environment.
    return subprocess.check_output(command, cwd=TESTS.parent, env={"PATH": os.environ["PATH"]}, text=True)


def test_gpu_test_has_a_part_for_each_file_with_gpu_tests():
    parts = re.search(r"for part in (.*?);", recipes("gpu-test"))[1].split()
    marked = [path for path in TESTS.rglob("test_*.py") if re.search(r"mark\.gpu\b", path.read_text())]
    assert sorted(path for part in parts for path in TESTS.glob(f"*/test_{part}.py")) == sorted(marked)


def test_every_benchmark_part_has_flags_and_peers_that_exist(monkeypatch):
    def check(case, settings):
        WORKLOADS[case.model].complete(case)
        if "memory" in settings:
            return bool(choose_budget_peers(settings["peers"]))
        return bool(choose_peers(settings.get("peers"), case.device, training=case.training))

    monkeypatch.setattr(sys.modules["hotblocks.cli.bench"], "_compare", check)
    lines = re.findall(r"-m hotblocks (bench .*)", recipes("gpu-bench").replace("\\\n", ""))
    assert {main(shlex.split(line)) for line in lines} == {0}
