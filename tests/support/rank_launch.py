"""Starting real ranks on loopback."""

import os
import subprocess
import sys
from pathlib import Path

import psutil

TESTS = Path(__file__).parent


def environment(**more):
    path = os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")]))
    return {**os.environ, "PYTHONPATH": path, "OMP_NUM_THREADS": "1", **more}


def start_torchrun(*words, ranks=2, **settings):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", ranks, "--local-addr", "127.0.0.1"]
    command += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", *words]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(list(map(str, command)), env=environment(**settings), **pipes)


def finish(process, seconds=600):
    """Its status, stdout and stderr. The pipes close only once every rank has ended, so an orphan is a timeout."""
    try:
        out, err = process.communicate(timeout=seconds)
    finally:
        if process.poll() is None:
            for child in psutil.Process(process.pid).children(recursive=True):
                child.kill()
            process.kill()
    return process.returncode, out, err


def torchrun(*words, seconds=600, **settings):
    return finish(start_torchrun(*words, **settings), seconds)


def error_lines(err):
    return [line for line in err.splitlines() if line.startswith("error:")]
