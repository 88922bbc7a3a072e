"""Code for the page: highlighted, and cut to a size that a browser and a reader can take."""

from __future__ import annotations

import functools
import itertools
import linecache
import os
import re
import textwrap
from dataclasses import dataclass
from typing import Any

from markupsafe import Markup, escape
from pygments.lexers.c_cpp import CppLexer
from pygments.lexers.python import PythonLexer
from pygments.token import Comment, Keyword, Name, Number, String

from hotblocks.diagnose.recorder.records import Compile

MOST_LINES = 200
LONGEST_LINE = 240
MOST_CHARACTERS = 500_000  # in all listings together; the slowest compiles come first

_COLOURS = {Comment: "c", Keyword: "k", String: "s", Number: "n", Name.Function: "f", Name.Class: "f"}
_COLUMNS = {
    "Source": {"source": "Source", "rewritten": "Rewritten", "guards": "Guards"},
    "Graph": {"captured_graph": "Captured", "forward_graph": "Forward", "backward_graph": "Backward"},
    "Kernels": {"kernels": "Kernels", "backward_kernels": "Backward", "wrapper": "Wrapper"},
}
# Where the imports and our own header end.
_FIRST_LINES = re.compile(r'^(?:class |def |extern "C"|\w+ = async_compile\.(?!wait))', re.MULTILINE)


@dataclass(frozen=True)
class Listing:
    """The highlighted lines of one dump, as the page shows them."""

    label: str
    file: str | None
    lines: list[Markup]
    first_line: int
    left_out: int


def side_by_side(compiles: dict[int, Compile]) -> dict[int, dict[str, list[Listing]]]:
    """Each compile's listings, by the title of their column."""
    room = MOST_CHARACTERS
    pages: dict[int, dict[str, list[Listing]]] = {}
    for number, record in compiles.items():
        texts = {dump.kind: (dump.file, dump.text) for dump in reversed(record.dumps)}
        if record.guards and "source" in texts:
            texts["guards"] = texts["source"][0], "\n".join(record.guards)
        pages[number] = {title: [] for title in _COLUMNS}
        for title, labels in _COLUMNS.items():
            for kind in (kind for kind in labels if kind in texts):
                file, text = texts[kind]
                start = None if title == "Source" else _FIRST_LINES.search(text)
                skipped = text.count("\n", 0, start.start()) if start else 0
                lines = text.rstrip().split("\n")[skipped:]
                shown = lines[: MOST_LINES if room > 0 else 0]
                shown = [_cut(shorten(_operation_first(line) if title == "Graph" else line)) for line in shown]
                room -= sum(map(len, shown))
                is_as_written = (
                    kind == "source" and record.written and record.written.co_firstlineno == record.place.line
                )
                first = record.place.line if is_as_written else skipped + 1
                listing = Listing(labels[kind], file, _highlight(shown, file), first, len(lines) - len(shown))
                pages[number][title].append(listing)
    return pages


def excerpt(place: dict[str, Any], reach: int = 2) -> list[tuple[int, Markup]]:
    """The lines round a place, with their numbers. Empty if its file cannot be read."""
    first = max(place["line"] - reach, 1)
    lines = linecache.getlines(place["file"])[first - 1 : place["line"] + reach]
    shown = [_cut(line) for line in textwrap.dedent("".join(lines)).rstrip().split("\n")] if lines else []
    return list(enumerate(_highlight(shown, ".py"), first))


def shorten(text: str) -> str:
    """Shorten the paths in a text, to start from the working folder or from their package."""
    text = re.sub(r"""(?<![^\s"'(])[^\s"'(]*(?:site|dist)-packages[/\\]""", "", text)
    try:
        folder = os.path.join(os.getcwd(), "")
    except OSError:  # the program removed it
        return text
    return text.replace(folder, "") if len(folder) > 3 else text


def _operation_first(line: str) -> str:
    """Reword a graph's line so that a narrow column shows its operation, and not its strides or what it frees."""
    line = re.sub(r";  [\w =]+ = None$", "", line.replace("    ", "  "))
    line = re.sub(r"# File: (.*?) in \S+, code: ", r"# \1  ", line).replace("torch.ops.aten.", "aten.")
    return re.sub(r'^( *\w+): "([^"]*)"( = .*)', r"\1\3  # \2", line)


def _cut(line: str) -> str:
    return line if len(line) <= LONGEST_LINE else f"{line[:LONGEST_LINE]} \u2026"


def _highlight(lines: list[str], file: str) -> list[Markup]:
    lexer = CppLexer() if file.endswith(".cpp") else PythonLexer()
    # Lexed in one piece, so that a string of several lines is one; joined a line at a time, so that each can be marked.
    drawn = [""]
    tokens = lexer.get_tokens_unprocessed("".join(f"{line}\n" for line in lines))
    for colour, run in itertools.groupby(tokens, key=lambda token: _colour(token[1])):
        for at, part in enumerate("".join(text for _, _, text in run).split("\n")):
            drawn += [""] * (at > 0)
            drawn[-1] += f'<i class="{colour}">{escape(part)}</i>' if colour and part else str(escape(part))
    return [Markup(line) for line in drawn[: len(lines)]]


@functools.cache
def _colour(token: Any) -> str | None:
    return next((name for kind, name in _COLOURS.items() if token in kind), None)
