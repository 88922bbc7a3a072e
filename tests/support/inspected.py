"""Recording a few calls, and stopping in the dumps under pdb."""

import bdb
import contextlib
import io
import json
import logging
import pdb
import sys

import pytest
import torch
from torch._dynamo.utils import clear_compilation_metrics, counters, get_compilation_metrics

import hotblocks


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "dumps"


def compiled(function, backend="eager", **options):
    return torch.compile(function, backend=backend, **options)


def record(folder, function, *calls, notices=()):
    """The report of calling `function` with each tuple of arguments."""
    with hotblocks.inspect(folder):
        for arguments in calls:
            function(*arguments)
    return report_in(folder, notices)


def report_in(folder, notices=()):
    report = json.loads((folder / "report.json").read_text())
    assert [notice["section"] for notice in report["notices"]] == list(notices), report["notices"]
    return report


def problems(report, kind):
    return [problem for problem in report["problems"] if problem["kind"] == kind]


def changes(report):
    found = [change for problem in problems(report, "recompile") for change in problem["changes"]]
    return [(change["name"], change["old"], change["new"]) for change in sorted(found, key=lambda c: c["compile"])]


def dump(folder, report, kind, number=0):
    return folder / next(file["file"] for file in report["compiles"][number]["files"] if file["kind"] == kind)


def counted(run):
    """What `run` returns from a fresh start, and Dynamo's own record of its compiles, graphs and breaks."""
    torch.compiler.reset()
    counters.clear()
    clear_compilation_metrics()
    # pytest listens to every logger, which would turn torch's trace on in the run that should be without it.
    trace = logging.getLogger("torch.__trace")
    pytests = [handler for handler in trace.handlers if type(handler).__module__.startswith("_pytest")]
    for handler in pytests:
        trace.removeHandler(handler)
    result = run()
    compiles = [(entry.compile_id, entry.co_name) for entry in get_compilation_metrics() if entry.co_name]
    return result, {"compiles": compiles, "stats": dict(counters["stats"]), "breaks": dict(counters["graph_break"])}


def line_with(file, text):
    return next(
        number
        for number, line in enumerate(file.read_text().splitlines(), 1)
        if text in line and " = " in line and "#" not in line.split(text)[0]
    )


@contextlib.contextmanager
def debugger(*commands):
    """`breakpoint()` starts a real pdb that is given these commands. Yields what it prints."""
    printed, hook = io.StringIO(), sys.breakpointhook
    session = pdb.Pdb(stdin=io.StringIO("\n".join(commands) + "\n"), stdout=printed, nosigint=True, readrc=False)
    sys.breakpointhook = lambda: session.set_trace(sys._getframe(1))
    try:
        yield printed
    finally:
        sys.settrace(None)
        sys.breakpointhook = hook
        bdb.Breakpoint.clearBreakpoints()
