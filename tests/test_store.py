"""The store: shared by fine-tunes and processes, and never a source of wrong code."""

import json
import os
import shutil
import signal
import stat
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from torch import nn
from toy_models import Block, Stack, assert_matches, counts, tokens, with_twin

from hotblocks import HotblocksWarning
from hotblocks.compiler import environment

pytestmark = pytest.mark.usefixtures("no_grad")

PROCESS = """
import json, pathlib, sys, time, torch
from toy_models import *
backend, seed, *meeting = sys.argv[1:]
model, twin = with_twin(Stack(seed=int(seed)), backend=backend, strict=True)
for folder in map(pathlib.Path, meeting):
    (folder / seed).touch()
    while len(list(folder.iterdir())) < 2:
        time.sleep(0.01)
with torch.no_grad():
    assert_matches(model(tokens(5 + int(seed))), twin(tokens(5 + int(seed))))
print(json.dumps([*counts(model), "torch.export._trace" in sys.modules]))
"""


def start(*arguments, **environment):
    return subprocess.Popen(
        [sys.executable, "-W", "error:Rebuilding", "-c", PROCESS, *map(str, arguments)],
        cwd=Path(__file__).parent,
        env={**os.environ, **environment},
        stdout=subprocess.PIPE,
        start_new_session=True,
    )


def finish(process):
    """Its compiles, its cache hits, and whether it imported the tracer."""
    output, _ = process.communicate(timeout=600)
    assert process.returncode == 0
    return tuple(json.loads(output))


def run(model=None):
    model, twin = with_twin(model or Stack(), strict=True)
    assert_matches(model(tokens()), twin(tokens()))
    return counts(model)


def entries(store):
    return sorted(store.glob("*/entry-*"))


@pytest.mark.codegen
def test_after_a_kill_the_store_is_sound_and_serves_a_fine_tune_with_no_compiler(store):
    victim = start("aoti", 0)
    while not list(store.glob("*/unfinished-*/*/*.cpp")):
        assert victim.poll() is None
        time.sleep(0.05)
    os.killpg(victim.pid, signal.SIGKILL)
    victim.communicate()
    assert not entries(store)

    assert finish(start("aoti", 0)) == (1, 0, True)
    assert not list(store.glob("*/unfinished-*"))
    assert finish(start("aoti", 1, CXX="no-such-compiler")) == (0, 1, False)


def test_two_processes_that_start_together_compile_once(store, tmp_path):
    (meeting := tmp_path / "meeting").mkdir()
    processes = [start("eager", seed, meeting) for seed in (0, 1)]
    assert sorted(finish(process)[:2] for process in processes) == [(0, 1), (1, 0)]
    assert len(entries(store)) == 1


def test_holds_no_weights_and_is_private(store):
    class Wide(Block):
        def __init__(self, index):
            super().__init__()
            self.linear = nn.Sequential(nn.Linear(8, 100_000), nn.Linear(100_000, 8))

    previous = os.umask(0)
    try:
        run(Stack(Wide, depth=1))
    finally:
        os.umask(previous)
    paths = [store, *store.rglob("*")]
    assert sum(path.stat().st_size for path in paths if path.is_file()) < 20_000
    assert not any(stat.S_IMODE(path.stat().st_mode) & 0o077 for path in paths)


def _truncate(file):
    file.write_bytes(file.read_bytes()[:40])


def _edit(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


def _swap_for_another_blocks(entry):
    model = Stack()
    for block in model.blocks:
        block.gain = 2.0
    run(model)
    (other,) = set(entries(entry.parents[1])) - {entry}
    shutil.rmtree(entry)
    shutil.move(other, entry)


DAMAGE = {
    "truncated code": (lambda entry: _truncate(entry / "graph.py"), "cut short"),
    "altered code": (lambda entry: _edit(entry / "graph.py", "tanh", "sin"), "altered"),
    "missing file": (lambda entry: (entry / "graph.py").unlink(), "missing"),
    "truncated manifest": (lambda entry: _truncate(entry / "manifest.json"), "manifest"),
    "manifest of another shape": (lambda entry: (entry / "manifest.json").write_text("[]"), "manifest"),
    "altered guard": (lambda entry: _edit(entry / "manifest.json", "== 8", "== 9"), "altered"),
    "foreign": (_swap_for_another_blocks, "another block"),
    "writable by others": (lambda entry: (entry / "graph.py").chmod(0o666), "another user"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_an_unsound_entry_is_rebuilt_with_a_notice(damage, store):
    spoil, notice = DAMAGE[damage]
    run()
    (entry,) = entries(store)
    spoil(entry)
    with pytest.warns(HotblocksWarning, match=f"Rebuilding.*{notice}"):
        assert run() == (1, 0)
    assert not entry.exists()
    assert run() == (0, 1)


def test_a_stale_entry_is_rebuilt_and_kept_for_the_installation_that_made_it(store, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(environment.installation(torch.device("cpu")), "torch", "2.0.0")
        run()
    with pytest.warns(HotblocksWarning, match="stale, since torch changed"):
        assert run() == (1, 0)
    assert len(entries(store)) == 2


def test_an_entry_in_another_format_is_left_alone(store):
    run()
    (entry,) = entries(store)
    _edit(entry / "manifest.json", '"format_version": 1', '"format_version": 2')
    with pytest.warns(HotblocksWarning, match="another hotblocks release"):
        assert run() == (1, 0)
    assert entry.exists()


def test_another_thread_count_gets_its_own_graph(store):
    run()
    threads = torch.get_num_threads()
    torch.set_num_threads(threads + 1)
    try:
        assert run() == (1, 0)
    finally:
        torch.set_num_threads(threads)


def test_an_unusable_store_is_reported_and_the_block_still_compiles(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("HOTBLOCKS_CACHE", str(tmp_path / "file"))
    with pytest.warns(HotblocksWarning, match="will not be kept.*HOTBLOCKS_CACHE"):
        assert sum(run()) == 1
