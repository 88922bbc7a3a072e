"""Finds the problems in a recording, ranked by the seconds of compiling that each cost."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from hotblocks.diagnose.recorder import advice
from hotblocks.diagnose.recorder.records import Break, Compile, Place, Recording
from hotblocks.failures.explaining import Finding, explain

# Inductor gives this as a Python warning, once a process, and not at all from its cache. The graph tells every time.
_COMPLEX_WARNING = (
    "UserWarning: Torchinductor does not support code generation for complex operators. "
    "Performance may be worse than eager."
)
_COMPLEX_TENSOR = re.compile(r'^ *\w+: "c(?:32|64|128)\[.* = .*', re.MULTILINE)


@dataclass
class Problem:
    """One thing for the user to fix, as report.json gives it."""

    kind: str  # "graph-break", "recompile", "eager" or "warning"
    title: str
    cause: str
    fix: str | None
    seconds_lost: float = 0.0
    place: Place | None = None
    called_from: Place | None = None
    detail: str | None = None  # in the compiler's words
    changes: list[dict[str, Any]] = field(default_factory=list)
    compiles: list[str] = field(default_factory=list)


def find_problems(recording: Recording) -> list[Problem]:
    problems = [*_breaks(recording.compiles), *_recompiles(recording.compiles), *_eager(recording)]
    with recording.section("warnings"):
        problems += _warnings(recording)
    return sorted(problems, key=lambda problem: -problem.seconds_lost)


def _breaks(compiles: list[Compile]) -> Iterator[Problem]:
    met_in: dict[Break, dict[Compile, Break]] = defaultdict(dict)
    for record in compiles:
        for found in record.breaks if record.outcome != "over the limit" else ():
            met_in[found][record] = found
    for found, records in met_in.items():
        # No second is counted twice: a recompile is its own problem, and a piece is lost whole.
        pieces = [record for record in compiles if record.piece_of == found and not record.recompile]
        retraced = [one for one in records if not (one.recompile or one.piece_of) and one.breaks[0] == found]
        seconds = sum(piece.seconds for piece in pieces) + sum(record.seconds_retracing for record in retraced)
        title, cause, fix = advice.for_break(found.reason, found.detail)
        if skipped := [record.name for record, there in records.items() if there.skips_function]:
            cause += f" torch cannot resume here, as in a loop or a `try`, so `{skipped[0]}` itself runs uncompiled."
        ids = [record.id for record in dict.fromkeys([*records, *pieces])]
        yield Problem("graph-break", title, cause, fix, seconds, found.place, found.called_from, found.detail, [], ids)


def _recompiles(compiles: list[Compile]) -> Iterator[Problem]:
    problems: dict[Any, Problem] = {}
    for record in compiles:
        if not (recompile := record.recompile):
            continue
        name, kind = (recompile.changes[0].name, recompile.changes[0].kind) if recompile.changes else ("", None)
        title, cause, fix = advice.for_recompile(kind, name, record.compiler)
        new = Problem("recompile", title, cause, fix, 0.0, recompile.place, record.called_from, recompile.reason)
        problem = problems.setdefault((record.place, name, kind), new)
        problem.seconds_lost += record.seconds
        problem.compiles.append(record.id)
        problem.changes += [
            {"compile": record.id, "name": change.name, "old": change.old, "new": change.new}
            for change in recompile.changes
        ]
        if record.outcome == "over the limit":
            problem.cause = f"{cause} `{record.name}` reached torch's limit on versions, so new cases run uncompiled."
    yield from problems.values()


def _eager(recording: Recording) -> Iterator[Problem]:
    for reason, names in recording.eager_blocks.items():
        tries = [record for record in recording.compiles if record.error == reason]
        seconds, place = sum(record.seconds for record in tries), tries and (tries[0].error_place or tries[0].place)
        title, ids = f"{', '.join(names)} ran eager", [record.id for record in tries]
        yield Problem("eager", title, f"{reason[:1].upper()}{reason[1:]}.", None, seconds, place or None, compiles=ids)
    for record in recording.compiles:
        if record.compiler == "torch.compile" and record.outcome == "failed" and not record.breaks:
            known = explain(record.error or "").findings
            cause, fix = (known[0].cause, known[0].fix) if known else ((record.error or "").partition("\n")[0], None)
            seconds = 0.0 if record.recompile or record.piece_of else record.seconds
            title = f"`{record.name}` could not be compiled"
            yield Problem("eager", title, cause, fix, seconds, record.place, None, record.error, [], [record.id])


def _warnings(recording: Recording) -> Iterator[Problem]:
    for text in recording.warnings:
        for finding in explain(text).findings[:1]:
            frame = finding.frame
            place = Place(frame.file, frame.line, frame.function or "") if frame and frame.line else None
            yield _warning(finding, text, place, [])
    for record in recording.compiles:
        graphs = [dump.text for dump in record.dumps if dump.kind == "captured_graph"]
        if any(dump.kind == "kernels" for dump in record.dumps) and (line := _COMPLEX_TENSOR.search("".join(graphs))):
            for finding in explain(_COMPLEX_WARNING).findings:
                yield _warning(finding, line[0].strip(), record.place, [record.id])


def _warning(finding: Finding, detail: str, place: Place | None, compiles: list[str]) -> Problem:
    title = finding.kind.replace("-", " ").capitalize()
    fix = f"{finding.fix} With hotblocks: {finding.hotblocks}" if finding.hotblocks else finding.fix
    return Problem("warning", title, finding.cause, fix, 0.0, place, None, detail, [], compiles)
