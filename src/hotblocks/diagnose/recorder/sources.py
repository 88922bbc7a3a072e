"""Writes each compiled function as Python: the original, its guards, and what Dynamo made of it."""

from __future__ import annotations

import inspect
import re
import textwrap
from collections import Counter, defaultdict
from types import CodeType

from hotblocks.diagnose.bytecode import render
from hotblocks.diagnose.recorder.folder import DumpFolder, as_comment
from hotblocks.diagnose.recorder.records import Compile, Dump, Recording


def write_sources(recording: Recording, folder: DumpFolder) -> None:
    versions: dict[int, list[Compile]] = defaultdict(list)
    for record in recording.compiles:
        if code := record.code or record.written:
            versions[id(code)].append(record)
    functions: Counter[str] = Counter()
    rewrites: Counter[str] = Counter()
    for records in versions.values():
        code = records[0].written or records[0].code
        assert code is not None
        name = re.sub(r"\W", "_", code.co_name)
        source = source_of(code)
        parts = [as_comment(f"{records[0].name}, at {code.co_filename}:{records[0].place.line}", "") + source]
        for record in records:
            rewritten = ""
            if record.rewritten:
                label = f"__transformed_code_{rewrites[name]}_for_{name}"
                rewrites[name] += 1
                with recording.section("rewritten code"):
                    rewritten = _rewritten(record, record.rewritten, label)
                    record.dumps.append(Dump("rewritten", folder.write(f"{label}.py", rewritten).name, rewritten))
            parts.append(_version(record) + rewritten)
        parts.append(as_comment("A call that passes the guards of no version above is compiled anew."))
        file = folder.write(f"full_code_for_{name}_{functions[name]}.py", "\n\n".join(parts))
        functions[name] += 1
        for record in records:
            record.dumps.insert(0, Dump("source", file.name, source))


def source_of(code: CodeType) -> str:
    """A function's source as written, or decompiled if the code is generated or has no file."""
    try:
        text = textwrap.dedent(inspect.getsource(code))
        if re.search(rf"^(async )?def {re.escape(code.co_name)}\b", text, re.MULTILINE):
            return text
    except (OSError, SyntaxError):
        pass
    return render(code).text


def _rewritten(record: Compile, code: CodeType, label: str) -> str:
    header = f"What Dynamo runs in place of {record.name} ({record.id}). A breakpoint here is not hit."
    graphs = [dump.file for dump in record.dumps if dump.kind == "captured_graph"]
    parts = [as_comment(header, *(f"{record.graph_name} is {file}" for file in graphs)) + render(code, name=label).text]
    for name, resume in record.resume_functions.items():
        parts.append(as_comment("The rest of the function, after the break.") + render(resume, name=name).text)
    return "\n\n".join(parts)


def _version(record: Compile) -> str:
    lines = [f"==== Version {record.id}: {record.outcome} ====", *record.notes]
    if record.recompile:
        lines.append(f"Needed because of: {record.recompile.reason}")
        lines += [f"  {change.name} was {change.old}, and is now {change.new}" for change in record.recompile.changes]
    lines += [f"Graph break at {found.place.file}:{found.place.line}: {found.reason}" for found in record.breaks]
    if record.error:
        lines.append(record.error)
    lines += [f"See {dump.file}" for dump in record.dumps]
    if record.guards:
        lines += ["", "It runs whenever all of these guards hold:", *(f"  {guard}" for guard in record.guards), ""]
    return as_comment(*lines)
