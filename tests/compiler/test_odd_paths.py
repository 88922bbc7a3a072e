"""Spaces, quotes and other odd characters in the folders that compiling uses."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from marks import slow

import hotblocks
from hotblocks import _torch
from hotblocks.compiler.backends.plain_paths import plain_inductor_folders, plain_scratch

ODD = 'Zoë\'s "own" [a] $b; (c) \\d #e 100%'
PROGRAM = """
import copy, sys, torch, hotblocks
backend, trains = sys.argv[1], sys.argv[2] == "True"
plain = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh()).eval()
model, x = hotblocks.optimize(copy.deepcopy(plain), backend=backend, strict=True), torch.ones(2, 8)
with torch.set_grad_enabled(trains):
    results = model(x), plain(x)
torch.testing.assert_close(*results)
if trains:
    sum(results).sum().backward()
    torch.testing.assert_close(model[0].weight.grad, plain[0].weight.grad)
print(hotblocks.report(model).compiles)
"""


@pytest.mark.parametrize("name", ["a b", "it's", ODD])
def test_inductor_is_given_paths_that_survive_its_splitting(name, tmp_path, monkeypatch):
    (odd := tmp_path / name).mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(odd))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(odd / "inductor"))
    with plain_inductor_folders(), plain_scratch(odd) as scratch:
        cache = _torch.inductor_cache_folder()
        assert shlex.split(f"{cache} {scratch}") == [cache, scratch]
        assert Path(cache).samefile(odd / "inductor")
        assert not torch._inductor.config.cpp_cache_precompile_headers
    assert os.environ["TORCHINDUCTOR_CACHE_DIR"] == str(odd / "inductor")
    assert torch._inductor.config.cpp_cache_precompile_headers


@pytest.mark.parametrize(
    ("backend", "trains"),
    [slow("aoti", False, codegen=True), slow("inductor", False, codegen=True), slow("inductor", True, codegen=True)],
)
def test_an_odd_home_and_temporary_folder_compile(backend, trains, tmp_path, stock_python):
    (odd := tmp_path / ODD).mkdir()
    unset = ("HOTBLOCKS_CACHE", "XDG_CACHE_HOME", "TORCHINDUCTOR_CACHE_DIR")
    environment = {name: value for name, value in os.environ.items() if name not in unset}
    environment |= {"HOME": str(odd), "TMPDIR": str(odd)}
    for compiles in ["1"] if trains else ["1", "0"]:
        command = [sys.executable, "-c", PROGRAM, backend, str(trains)]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
        assert (done.returncode, done.stdout.strip()) == (0, compiles), done.stderr


@pytest.mark.slow
@pytest.mark.codegen
def test_a_bundle_is_written_to_an_odd_folder(tmp_path, no_grad):
    model, x = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh()).eval(), torch.randn(2, 8)
    expected = model(x)
    hotblocks.export(model, tmp_path / ODD, backend="aoti", args=(x,))
    torch.testing.assert_close(hotblocks.optimize(model, bundle=tmp_path / ODD, strict=True)(x), expected)
