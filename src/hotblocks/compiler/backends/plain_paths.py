"""Paths that Inductor can use. It joins a compiler's arguments with spaces and splits them again, quoting no file."""

from __future__ import annotations

import atexit
import functools
import os
import shlex
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from hotblocks import _torch
from hotblocks.errors import CannotCompileError

_CACHE = "TORCHINDUCTOR_CACHE_DIR"
_REDIRECTING = threading.RLock()


def is_plain(path: str | Path) -> bool:
    spelled = Path(path).absolute().as_posix().replace("~", "")  # as in Windows' short names
    return shlex.quote(spelled) == spelled


def plain_scratch(*preferred: Path) -> tempfile.TemporaryDirectory[str]:
    for parent in (*map(str, preferred), tempfile.gettempdir(), "/tmp", "/var/tmp"):
        if is_plain(parent) and os.access(parent, os.W_OK):
            return tempfile.TemporaryDirectory(prefix="hotblocks-", dir=os.path.abspath(parent))
    raise CannotCompileError("Inductor needs a folder with no space or quote in its path. Name one in TMPDIR")


@contextmanager
def plain_inductor_folders() -> Iterator[None]:
    """Has Inductor reach its cache through a symbolic link, if the cache's own path is not plain."""
    with ExitStack() as undo:
        if not is_plain(tempfile.gettempdir()):  # where they are kept, whatever the cache's path
            undo.enter_context(_torch.without_precompiled_headers())
        # The variable is the whole process's, so other threads wait until it is set back.
        with _REDIRECTING:
            # On Windows a link needs privileges.
            if os.name == "posix" and not is_plain(cache := _torch.inductor_cache_folder()):
                undo.enter_context(_REDIRECTING)
                os.environ[_CACHE] = _link_to(cache)
                undo.callback(os.environ.__setitem__, _CACHE, cache)
        yield


@functools.cache
def _link_to(folder: str) -> str:
    scratch = plain_scratch()
    atexit.register(scratch.cleanup)  # and no sooner, since Inductor remembers paths
    link = Path(scratch.name, "inductor")
    link.symlink_to(folder)
    return str(link)
