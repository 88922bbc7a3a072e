"""Draws a recording as one HTML file, with no script in it and nothing to fetch."""

from __future__ import annotations

import functools
import re
from collections import defaultdict
from typing import Any
from urllib.parse import quote

import jinja2
from markupsafe import Markup, escape

from hotblocks.diagnose.page import listings
from hotblocks.diagnose.recorder.records import Compile

# A real pipeline has megabytes of graphs. The files and the JSON hold everything; the page holds this much.
MOST_PROBLEMS = 100
MOST_COMPILES = 200

_INVISIBLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def draw_page(report: dict[str, Any], compiles: list[Compile]) -> str:
    slowest = sorted(range(len(compiles)), key=lambda at: -compiles[at].seconds)[:MOST_COMPILES]
    columns = listings.side_by_side({at: compiles[at] for at in slowest})
    rows = [{**report["compiles"][at], "number": at, "columns": columns[at]} for at in sorted(slowest)]
    problems = [{**problem, "rank": rank} for rank, problem in enumerate(report["problems"][:MOST_PROBLEMS], 1)]
    spans = [span for row in rows for span in row["spans"]]
    start = min((span["start"] for span in spans), default=0.0)
    page = (
        _templates()
        .get_template("page.html")
        .render(
            report=report,
            problems=problems,
            lines=_by_line(problems),
            rows=rows,
            anchors={row["id"]: row["number"] for row in rows},
            start=start,
            length=max((span["start"] + span["seconds"] - start for span in spans), default=0.0),
            phases={span["phase"] for span in spans},
        )
    )
    return _INVISIBLE.sub("\ufffd", page)


def _by_line(problems: list[dict[str, Any]]) -> list[list[dict[str, Any]]]:
    lines = defaultdict(list)
    for problem in problems:
        if place := problem["place"]:
            lines[place["file"], place["line"]].append(problem)
    return [lines[line] for line in sorted(lines)]


def _prose(text: str) -> Markup:
    """Escape text for HTML, and show what stands in backticks as code."""
    return Markup(re.sub(r"`([^`\n]+)`", r"<code>\1</code>", str(escape(listings.shorten(text[:2000])))))


def _seconds(seconds: float) -> str:
    return f"{seconds:.{2 if seconds < 1 else 1 if seconds < 100 else 0}f} s"


@functools.cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(
        prose=_prose, seconds=_seconds, short=listings.shorten, excerpt=listings.excerpt, link=lambda file: quote(file)
    )
    return templates
