"""Compiled graphs on disk, without weights. docs/store.md describes the layout."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import shutil
import stat
import tempfile
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock

from hotblocks.files import cache_folder

FORMAT_VERSION = 1
_MANIFEST = "manifest.json"
_UNFINISHED = "unfinished-"


def store_folder() -> Path:
    # A folder of our own inside it, since the user's may be shared and is not ours to lock down.
    return cache_folder() / "graphs"


def make_private(folder: Path) -> None:
    """Entries hold native code, so nobody else may be able to write there."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if hasattr(os, "geteuid"):
        status = folder.stat()
        if status.st_uid != os.geteuid():
            raise PermissionError("it belongs to another user")
        if stat.S_IMODE(status.st_mode) & 0o077:
            folder.chmod(0o700)


class UnsoundEntryError(Exception):
    """Why an entry must never be run."""


@dataclass(frozen=True)
class Entry:
    folder: Path

    def read(self) -> dict[str, Any] | None:
        """What was stored beside the files, or None for another release's format."""
        try:
            self._check_owner(self.folder)
            self._check_owner(self.folder / _MANIFEST)
            manifest = json.loads((self.folder / _MANIFEST).read_bytes())
            if manifest["format_version"] != FORMAT_VERSION:
                return None
            if manifest.pop("checksum") != _checksum(manifest):
                raise UnsoundEntryError("its manifest was altered")
        except (OSError, ValueError, KeyError, TypeError):
            raise UnsoundEntryError("its manifest is missing or cut short") from None
        if manifest["key"] != self.folder.parent.name:
            raise UnsoundEntryError("it was built for another block")
        return manifest

    def check_files(self, manifest: dict[str, Any]) -> None:
        try:
            for file in self.folder.iterdir():
                self._check_owner(file)
            intact = _file_checksums(self.folder) == manifest["files"]
        except OSError:
            intact = False
        if not intact:
            raise UnsoundEntryError("a file in it is missing, cut short or altered")

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    @staticmethod
    def _check_owner(path: Path) -> None:
        status = path.lstat()
        if hasattr(os, "geteuid") and (status.st_uid != os.geteuid() or status.st_mode & 0o022):
            raise UnsoundEntryError("another user could have written it")


class Shelf:
    """The entries of one key: a block, called one way. They differ in sizes, and in what they were built with."""

    def __init__(self, root: Path, key: str) -> None:
        self.folder = root / key

    def entries(self) -> list[Entry]:
        """Safe without the lock, since an entry appears whole, by a rename."""
        return [Entry(folder) for folder in sorted(self.folder.glob("entry-*"))]

    @contextlib.contextmanager
    def locked(self, while_waiting: Callable[[], contextlib.AbstractContextManager[None]]) -> Iterator[None]:
        """The operating system frees this lock when its holder dies, and the next holder clears up after it."""
        make_private(self.folder)
        lock = filelock.FileLock(self.folder / "lock", mode=0o600)
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            with while_waiting():
                lock.acquire()
        try:
            for abandoned in self.folder.glob(f"{_UNFINISHED}*"):
                shutil.rmtree(abandoned, ignore_errors=True)
            yield
        finally:
            lock.release()

    @contextlib.contextmanager
    def draft(self) -> Iterator[Path]:
        """A folder to build in, under the lock. It is removed unless it gets published."""
        folder = Path(tempfile.mkdtemp(prefix=_UNFINISHED, dir=self.folder))
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def publish(self, draft: Path, facts: dict[str, Any]) -> None:
        manifest = {"format_version": FORMAT_VERSION, "key": self.folder.name, "files": _file_checksums(draft), **facts}
        (draft / _MANIFEST).write_text(json.dumps({**manifest, "checksum": _checksum(manifest)}, indent=1))
        for file in draft.iterdir():
            file.chmod(0o600)
        # A name is never used twice: the dynamic loader would hand back the library that it first saw there.
        draft.rename(self.folder / f"entry-{uuid.uuid4().hex}")


def _checksum(manifest: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()


def _file_checksums(folder: Path) -> dict[str, str]:
    files = (file for file in folder.iterdir() if file.name != _MANIFEST)
    return {file.name: hashlib.sha256(file.read_bytes()).hexdigest() for file in files}
