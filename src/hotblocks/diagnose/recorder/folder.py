"""The folder of dumps. A list in it says which files are ours, so that no other is ever replaced or removed."""

from __future__ import annotations

import hashlib
import itertools
import json
import linecache
import os
import re
from pathlib import Path

from hotblocks.errors import HotblocksError
from hotblocks.files import atomic_path, check_writable

PAGE, REPORT = "index.html", "report.json"
_LIST = ".hotblocks-files.jsonl"
_FORMAT_VERSION = 1


class DumpFolder:
    """The folder that a recording is written to."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        """Clears away the last recording. Fails at once, and changes nothing, if this one could not be written."""
        self.path = Path(os.path.abspath(Path(path).expanduser()))
        if os.environ.get("WORLD_SIZE", "1") != "1" and os.environ.get("RANK", "").isdigit():
            self.path /= f"rank_{os.environ['RANK']}"
        if os.path.lexists(self.path) and not self.path.is_dir():
            raise HotblocksError(f"{self.path} is a file. Choose a folder for the dumps.")
        check_writable(self.path / _LIST, overwrite=True)
        ours = self._unchanged_files()
        for file in (self.path / PAGE, self.path / REPORT):
            if os.path.lexists(file) and file not in ours:
                raise HotblocksError(
                    f"{file} is not as hotblocks wrote it, so will not be replaced. Move it, or use another folder."
                )
        for file in ours:
            file.unlink(missing_ok=True)
        with atomic_path(self.path / _LIST, overwrite=True) as scratch:
            scratch.write_bytes(b"")

    def write(self, name: str, text: str) -> Path:
        """Write a file under that name, with a number added if the name is taken, and list it as ours."""
        stem, suffix = os.path.splitext(re.sub(r"[^\w.]", "_", name))
        stem = stem.encode()[:200].decode(errors="ignore")
        names = (f"{stem}{f'_{number}' if number else ''}{suffix}" for number in itertools.count())
        file = next(self.path / name for name in names if not os.path.lexists(self.path / name))
        content = text.encode(errors="backslashreplace")
        with atomic_path(file, overwrite=False) as scratch:
            scratch.write_bytes(content)
            # Listed first, so that the next run also clears up after one that was killed.
            entry = {"format_version": _FORMAT_VERSION, "file": file.name, "sha256": _checksum(content)}
            with (self.path / _LIST).open("a", encoding="utf-8") as entries:
                print(json.dumps(entry), file=entries)
        linecache.checkcache(str(file))
        return file

    def _unchanged_files(self) -> list[Path]:
        listed = {}
        try:
            for line in (self.path / _LIST).read_bytes().splitlines():
                entry = json.loads(line)
                listed[entry["file"]] = entry["sha256"]
        except (OSError, ValueError, KeyError, TypeError):
            pass  # What the list does not vouch for is somebody else's.
        files = [file for file in self.path.glob("*") if file.name in listed and file.is_file()]
        return [file for file in files if _checksum(file.read_bytes()) == listed[file.name]]


def as_comment(*paragraphs: str) -> str:
    return "".join(f"# {line}".rstrip() + "\n" for text in paragraphs for line in text.splitlines() or [""])


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
