"""`hotblocks explain`: why compiling failed, from a log."""

from __future__ import annotations

import json
import os
import sys
from typing import Annotated, BinaryIO

import typer

from hotblocks.errors import HotblocksError
from hotblocks.failures import explaining


def explain(
    file: Annotated[str | None, typer.Argument(help="The log. With - or no name, standard input.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the findings as one JSON object.")] = False,
) -> None:
    """Say why torch.compile or torch.export failed, and how to fix it, from an error log."""
    explanation = explaining.explain(_read(file))
    if as_json:
        # The same strings, but they can be put inside a web page's script as they are.
        print(json.dumps(explanation.to_dict()).replace("<", "\\u003c"))
    else:
        encoding = sys.stdout.encoding or "utf-8"
        print(str(explanation).encode(encoding, "replace").decode(encoding))


def _read(file: str | None) -> str:
    if file in (None, "-") and (sys.stdin is None or (file is None and sys.stdin.isatty())):
        raise HotblocksError(
            "No log was given. Name a file, pipe one in (`python run.py 2>&1 | hotblocks explain`), "
            "or pass - and paste one."
        )
    try:
        if file is None or file == "-":
            return _text(sys.stdin.buffer, "Standard input")
        with open(file, "rb") as stream:
            if os.fstat(stream.fileno()).st_size > explaining.LARGEST_LOG:
                raise HotblocksError(f"{file!r} {explaining.TOO_LARGE}")
            return _text(stream, repr(file))
    except OSError as error:
        raise HotblocksError(f"Cannot read {(file or '-')[:200]!r}: {error.strerror}. Name a log file.") from None


def _text(stream: BinaryIO, name: str) -> str:
    data = stream.read(explaining.LARGEST_LOG + 1)
    if len(data) > explaining.LARGEST_LOG:
        raise HotblocksError(f"{name} {explaining.TOO_LARGE}")
    # A log that was rotated while open starts with zeros.
    data = data.lstrip(b"\0")
    text = data.decode(json.detect_encoding(data), "replace")
    if "\0" in text[:1000] and "\ufffd" in text[:1000]:
        raise HotblocksError(f"{name} is not text. If it is compressed, unpack it first.")
    return text
