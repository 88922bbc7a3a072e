"""The commands behind tests/formats. Run as a script with a release on the path, it writes that release's files."""

import contextlib
import os
import runpy
import shlex
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import tiny_pipelines
import torch

import hotblocks
from hotblocks.cli import main

ON_CPU = "--device cpu --dtype fp32"
SMALL = f"{ON_CPU} --no-compile --height 16 --width 16"
TINY_BENCH = "--tiny --layers 1 --height 32 --width 32 --rounds 1 --device cpu"
COMMANDS = {
    "pictures": f"generate sd {SMALL} --prompts prompts.txt --steps 2 --seed 4 --scheduler euler --step-cache fast",
    "videos": f"generate wan {SMALL} --prompts prompts.txt --steps 2 --seed 4 --frames 5 --quantize int8",
    "tuned": f"tune sd {SMALL} --prompt 'a fox' --steps 8 --scheduler ddim --trials 6 --search-seeds 1 --min-psnr 40",
    "bench.json": f"bench wan {TINY_BENCH} --peers eager",
    "bench.csv": f"bench wan {TINY_BENCH} --peers eager",
    "accuracy.csv": f"bench --accuracy --only wan {TINY_BENCH} --backend eager",
}
PROMPTS = "a fox\nun héron\na fox\n"
SCRIPT = """\
import torch


@torch.compile(backend="eager")
def step(x):
    print("halfway", x := x + 1)
    return x * 2


step(torch.ones(2))
"""


def words(output):
    """The command that writes `output` in the current folder."""
    command, *rest = shlex.split(COMMANDS[output])
    return [command, "--output", output, *rest]


def pin(model, configs):
    """Gives the saved pipeline `model` the configs, sizes and dates that the ids of prompts were computed from."""
    for file in model.glob("*/*.json"):
        file.write_bytes(file.read_bytes().ljust(2**16))
    shutil.copytree(configs, model, dirs_exist_ok=True)
    for file in model.rglob("*"):
        os.utime(file, (0, 0))


def relative_paths():
    """Leaves the current folder out of real paths, which the ids of prompts count and `tune` records."""
    realpath, here = os.path.realpath, os.getcwd() + os.sep
    return mock.patch("os.path.realpath", lambda *path, **how: realpath(*path, **how).removeprefix(here))


def inspect():
    Path("script.py").write_text(SCRIPT)
    with hotblocks.inspect("inspected"):
        runpy.run_path("script.py")


def linear():
    """What the OpenVINO bundle was made from, so it must never change."""
    model = torch.nn.Sequential(torch.nn.Linear(8, 4, bias=False), torch.nn.SiLU())
    model[0].weight.data = torch.arange(32.0).view(4, 8) / 32 - 0.5
    return model.eval()


def write(folder):
    Path("prompts.txt").write_text(PROMPTS, encoding="utf-8")
    for name in ("sd", "wan"):
        tiny_pipelines.build(name).save_pretrained(name)
        for config in [Path(name, "model_index.json"), *Path(name).glob("*/config.json")]:
            (folder / "configs" / config.parent).mkdir(parents=True, exist_ok=True)
            shutil.copy(config, folder / "configs" / config)
        pin(Path(name), folder / "configs" / name)
    hotblocks.export(linear(), folder / "openvino", backend="openvino", args=(torch.ones(2, 8),))
    for output in COMMANDS:
        with contextlib.nullcontext() if words(output)[0] == "bench" else relative_paths():
            assert main(words(output)) == 0
        shutil.move(output, folder)
    inspect()
    shutil.move("inspected", folder)
    for large in [*folder.glob("tuned/*.png"), folder / "inspected" / "index.html"]:
        large.unlink()


if __name__ == "__main__":
    destination = Path(sys.argv[1]).resolve()
    print(f"Writing with {hotblocks.__file__}")
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        write(destination)
