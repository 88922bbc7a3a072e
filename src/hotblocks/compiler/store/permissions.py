"""Who may have written to the store. Entries hold native code, so it has to be this user or root."""

from __future__ import annotations

import os
import stat
from pathlib import Path

_OTHERS_WRITE = 0o022
_OTHERS_READ = 0o055


def why_untrusted(path: Path, root: Path) -> str | None:
    """Why nothing at `path`, in the store at `root`, may be run, and how to mend that."""
    status = path.stat() if path == root else path.lstat()
    if not hasattr(os, "geteuid"):
        return None
    name = "the folder" if path == root else path.name
    if stat.S_ISLNK(status.st_mode):
        return f"{name} is a symbolic link. Copy the files themselves"
    if status.st_uid not in (0, os.geteuid()):
        return (
            f"{name} belongs to another user (uid {status.st_uid}). "
            f"If you trust that copy, run `chown -R {os.geteuid()} {root}`"
        )
    if status.st_mode & _OTHERS_WRITE:
        return (
            f"another user could have written {name} (mode {stat.S_IMODE(status.st_mode):o}). "
            f"If you trust that copy, run `chmod -R go-w {root}`"
        )
    return None


def unreadable(root: Path) -> str:
    return f"this user may not read it. Have its owner run `chmod -R a+rX {root}`"


def is_ours(path: Path) -> bool:
    return not hasattr(os, "geteuid") or path.stat().st_uid == os.geteuid()


def claim(folder: Path, mode: int = 0o700) -> None:
    """Makes a folder that only this user can write to. Who may read an existing one is its owner's choice."""
    if not folder.is_dir():
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.chmod(mode)  # whatever the umask
    if not is_ours(folder):
        raise PermissionError("it belongs to another user")
    if hasattr(os, "geteuid") and (now := folder.stat().st_mode) & _OTHERS_WRITE:
        folder.chmod(stat.S_IMODE(now) & 0o700)


def folder_mode(root: Path) -> int:
    """The mode for a new folder: as readable as the store, so that one opened to other users stays open."""
    return 0o700 | root.stat().st_mode & _OTHERS_READ
