"""Reads the texts in which Dynamo gives its guards, graph breaks and reasons for recompiling."""

from __future__ import annotations

import json
import re

from hotblocks.diagnose.recorder.places import is_own, nearest, nearest_own
from hotblocks.diagnose.recorder.records import Break, Place

_FRAME = re.compile(r'^  File "(.*)", line (\d+), in (.*)$', re.MULTILINE)
_GUARD = re.compile(r"^[| ]*\+- [A-Z_]+: (.*)$", re.MULTILINE)
_GUARDED = re.compile(r"^[| ]*\+- \w*GuardManager: source=(.*?), accessed_by=", re.MULTILINE)


def read_break(text: str, function: Place) -> Break:
    """Parse Dynamo's report of a graph break. `function`, the one being compiled, stands in if no line is named."""
    text = text.partition("\nTraceback (most recent call last):")[0]
    message, _, frames = text.partition("\nUser code traceback:")
    places = [Place(file, int(line), name) for file, line, name in reversed(_FRAME.findall(frames))]
    place = nearest(places) or function
    heading = re.search(r"^(?:Graph Break Reason: )?(.+)\n  Explanation: ", message, re.MULTILINE)
    reason = heading[1] if heading else message.strip().partition("\n")[0]
    detail = message[heading.start(1) :] if heading else message
    detail = detail.partition("\nStack variable source attribution:")[0].strip()
    called_from = None if is_own(place) else nearest_own(places)
    return Break(reason, place, called_from, detail, skips_function="Skipping the f" in message)


def read_guards(tree: str) -> tuple[list[str], list[str]]:
    """Parse Dynamo's tree of guards into their conditions and the paths of the values that they test."""
    conditions = [condition.rstrip() for condition in _GUARD.findall(tree)]
    if not conditions:
        raise ValueError("torch prints its guards in a form that is not known")
    # Dynamo checks every tensor for marks that hardly any has. They would bury the rest.
    conditions = [text for text in conditions if not re.match(r"hasattr\(.*, '_dynamo_\w+'\) == False", text)]
    return [re.sub(r" {3,}# ", "  # ", text) for text in conditions], _GUARDED.findall(tree)


def read_recompile(text: str) -> tuple[str, str]:
    """The id of the version that ran last, and the guard of it that failed."""
    reason = json.loads(text)[0] if text.startswith("[") else text
    compile_id, _, guard = reason.partition(": ")
    return compile_id, guard.partition("\nUser stack trace:")[0].strip()


def line_that_uses(source: str, guards: list[str], function: Place) -> Place | None:
    """The line that made Dynamo guard on `source`, if it is in the function's own file.

    Guards give only the end of a file's name, so a line in another file cannot be placed.
    """
    for guard in guards:
        if source in guard.partition("  # ")[0]:
            for file, line, name in re.findall(r"  # ([^#]+):(\d+) in (\S+)", guard):
                if function.file.endswith(file):
                    return Place(function.file, int(line), name)
    return None
