"""Compiled graphs on disk, without weights. docs/store.md describes the layout. It imports no torch."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from hotblocks.byte_sizes import parse_size
from hotblocks.compiler.store import permissions
from hotblocks.compiler.store.entry import REMOVED, Entry, Usage
from hotblocks.errors import HotblocksError
from hotblocks.files import cache_folder

if TYPE_CHECKING:
    from filelock import BaseFileLock

DEFAULT_CAP = "10GiB"
_UNFINISHED = "unfinished-"
_LOCK = "lock"
# Only what bears such a name is ever listed or removed.
_KEY_FOLDER_NAME = re.compile(r"\w*-[0-9a-f]{32}")
_ENTRY_NAME = re.compile(r"entry-[0-9a-f]{32}")
_SECONDS_BETWEEN_TRIES = 0.05


def store_folder() -> Path:
    # A folder of our own inside it, since the user's may be shared and is not ours to lock down.
    return cache_folder() / "graphs"


def size_cap() -> int:
    text = os.environ.get("HOTBLOCKS_CACHE_SIZE") or DEFAULT_CAP
    try:
        return parse_size(text)
    except HotblocksError:
        raise HotblocksError(
            f"HOTBLOCKS_CACHE_SIZE cannot be {text[:40]!r}. Give a size with its unit, such as {DEFAULT_CAP} or 500MB."
        ) from None


class Store:
    """The folder of all stored graphs, with a `KeyFolder` for each key."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def key_folder(self, key: str) -> KeyFolder:
        return KeyFolder(self.root / key)

    def key_folders(self) -> list[KeyFolder]:
        return list(map(KeyFolder, _folders(self.root, _KEY_FOLDER_NAME)))

    def usage(self) -> dict[Entry, Usage]:
        """Every entry, the least recently used first."""
        found = [
            (entry, usage)
            for key_folder in self.key_folders()
            for entry in key_folder.entries()
            if (usage := entry.usage())
        ]
        return dict(sorted(found, key=lambda pair: pair[1].last_used))

    def open_for_writing(self) -> None:
        """Makes the store's folder. Raises OSError if it is read-only or somebody else's."""
        permissions.claim(self.root)
        tempfile.TemporaryFile(dir=self.root).close()  # permission bits miss read-only mounts

    def shrink(self, cap: int, keep: Entry) -> dict[Entry, Usage]:
        """Remove the least recently used entries until the rest fit, and return those removed."""
        entries, removed = self.usage(), {}
        excess = sum(usage.bytes for usage in entries.values()) - cap
        for entry, usage in entries.items():
            if excess > 0 and entry != keep:
                if entry.remove():
                    removed[entry] = usage
                if not entry.exists():  # also when another process was quicker
                    excess -= usage.bytes
        self._tidy()
        return removed

    def clear(self) -> dict[Entry, Usage]:
        """Remove every entry, and return those removed. A build in progress goes on."""
        removed = {entry: usage for entry, usage in self.usage().items() if entry.remove()}
        self._tidy()
        return removed

    def _tidy(self) -> None:
        for key_folder in self.key_folders():
            key_folder.tidy()


class KeyFolder:
    """The entries of one key, which is a block called one way. They differ in sizes, and in what built them."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._root = folder, folder.parent

    def entries(self) -> list[Entry]:
        """Lists its entries. That needs no lock, since an entry appears and goes whole, by a rename."""
        return list(map(Entry, _folders(self.folder, _ENTRY_NAME)))

    def why_refused(self) -> str | None:
        """Why this folder is not trusted. Whoever can write above an entry can swap it between check and use."""
        for folder in (self._root, self.folder):
            try:
                if reason := permissions.why_untrusted(folder, self._root):
                    return reason
                os.scandir(folder).close()
            except PermissionError:
                return permissions.unreadable(self._root)
            except OSError:
                break  # nothing is stored there
        return None

    def close_to_others(self) -> None:
        """Mend the modes of this user's own folders. What is in them is still checked file by file."""
        with contextlib.suppress(OSError):
            permissions.claim(self._root)
            if self.folder.is_dir() and not self.folder.is_symlink():
                permissions.claim(self.folder)

    @contextlib.contextmanager
    def locked(self, while_waiting: Callable[[], contextlib.AbstractContextManager[None]]) -> Iterator[None]:
        """Holds this folder's lock. The system frees it if its holder dies, and the next holder clears up."""
        if (lock := self._take()) is None:
            with while_waiting():
                while (lock := self._take()) is None:
                    time.sleep(_SECONDS_BETWEEN_TRIES)
        try:
            self._remove_leftovers()
            yield
        finally:
            lock.release()
            self.tidy()

    @contextlib.contextmanager
    def draft(self) -> Iterator[Path]:
        """A folder to build in, under the lock. It is removed unless it gets published."""
        folder = Path(tempfile.mkdtemp(prefix=_UNFINISHED, dir=self.folder))
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def tidy(self) -> None:
        """Remove what dead processes left, and this folder itself if it is empty, unless somebody is building there."""
        with contextlib.suppress(OSError):
            if self.entries() and not self._leftovers():
                return
            with _lock(self._root):
                if not self.folder.is_dir() or (lock := _try_lock(self.folder)) is None:
                    return
                try:
                    self._remove_leftovers()
                finally:
                    lock.release()
                if not self.entries():
                    (self.folder / _LOCK).unlink(missing_ok=True)
                    self.folder.rmdir()

    def _take(self) -> BaseFileLock | None:
        # The store's own lock is held for an instant, so that no key folder is locked while it is being removed.
        with _lock(self._root):
            if self.folder.is_symlink():
                raise PermissionError(f"{self.folder.name} is a symbolic link")
            permissions.claim(self.folder, permissions.folder_mode(self._root))
            return _try_lock(self.folder)

    def _leftovers(self) -> list[Path]:
        return _folders(self.folder, re.compile(f"({_UNFINISHED}|{REMOVED}).+"))

    def _remove_leftovers(self) -> None:
        for folder in self._leftovers():
            shutil.rmtree(folder, ignore_errors=True)


def _folders(parent: Path, name: re.Pattern[str]) -> list[Path]:
    try:
        with os.scandir(parent) as found:
            return sorted(Path(x.path) for x in found if name.fullmatch(x.name) and x.is_dir(follow_symlinks=False))
    except OSError:  # removed meanwhile, or unreadable, which `why_refused` tells
        return []


def _lock(folder: Path) -> BaseFileLock:
    import filelock  # slow to import, and reading takes no lock

    return filelock.FileLock(folder / _LOCK, mode=0o600)


def _try_lock(folder: Path) -> BaseFileLock | None:
    lock = _lock(folder)
    try:
        lock.acquire(blocking=False)
    except TimeoutError:
        return None
    return lock
