"""Finds the graph for a call: in this process, else in the store, else by compiling it."""

from __future__ import annotations

import atexit
import contextlib
import functools
import logging
import shutil
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hotblocks.compiler.backends import BACKENDS
from hotblocks.compiler.build import build
from hotblocks.compiler.graph import Graph
from hotblocks.compiler.guards import failed_guard
from hotblocks.compiler.request import Request
from hotblocks.compiler.store import Entry, Shelf, UnsoundEntryError, make_private, store_folder
from hotblocks.errors import CannotCompileError, first_line

_log = logging.getLogger("hotblocks")
# Tracing and Inductor keep global state, so a process builds one graph at a time.
_BUILDING = threading.RLock()
# Python numbers are compiled in. One that changes at each step would compile at each step.
MOST_SCALAR_VARIANTS = 4


@dataclass
class Obtained:
    graph: Graph
    backend: str
    seconds: float
    why_compiled: str | None  # None if it came from the store
    users: dict[str, None] = field(default_factory=dict)


@dataclass
class _Search:
    """What a look through the store found."""

    graph: Graph | None = None
    failed_guard: str | None = None
    stale: str | None = None
    unsound: dict[Entry, str] = field(default_factory=dict)


class Library:
    def __init__(self, notify: Callable[[str], None]) -> None:
        self._notify = notify
        self.obtained: list[Obtained] = []
        self._by_key: dict[tuple[str, str], list[Obtained]] = defaultdict(list)
        self._failures: dict[tuple[str, str], str] = {}
        self._scalar_variants: dict[Any, dict[Any, set[tuple[str, ...]]]] = defaultdict(dict)

    def graph_for(self, request: Request) -> Graph:
        key = (request.key, request.block.code.digest)
        with _BUILDING:
            found = next((old for old in self._by_key[key] if not failed_guard(old.graph.guards, request.call)), None)
            if found is None:
                if key in self._failures:
                    raise CannotCompileError(self._failures[key])
                try:
                    found = self._obtain(request)
                except CannotCompileError as error:
                    if not request.why_not_now:
                        self._failures[key] = str(error)
                    raise
                self._by_key[key].append(found)
                self.obtained.append(found)
        found.users[request.name] = None
        return found.graph

    def forget_failures(self) -> None:
        self._failures.clear()

    def _obtain(self, request: Request) -> Obtained:
        start = time.perf_counter()
        search, reason = _search(self._shelf(request.key, to_write=False), request), None
        if (graph := search.graph) is None:
            self._check_worth_building(request)
            request.rehearsal.run()
            request.rehearsal.check_purity()
            shelf = self._shelf(request.key, to_write=True)
            waiting = f"Waiting for another process to compile {request.name}"
            with shelf.locked(lambda: _progress(waiting)):
                search = _search(shelf, request)
                if (graph := search.graph) is None:
                    reason = self._explain_miss(search, request)
                    with _progress(f"Compiling {request.name} ({reason})"), shelf.draft() as draft:
                        graph, facts = build(request, draft)
                        self._publish(shelf, draft, facts)
        return Obtained(graph, request.backend, time.perf_counter() - start, reason)

    def _check_worth_building(self, request: Request) -> None:
        if reason := request.why_not_now or BACKENDS[request.backend].why_unusable(request.device):
            raise CannotCompileError(reason)
        call = request.call
        seen = self._scalar_variants[request.block.key, call.form].setdefault(call.shapes, set())
        if call.scalars not in seen and len(seen) >= MOST_SCALAR_VARIANTS:
            raise CannotCompileError(
                f"a Python number or string among its arguments has had over {MOST_SCALAR_VARIANTS} values, "
                "and each needs a graph of its own. Pass it as a tensor"
            )
        seen.add(call.scalars)

    def _shelf(self, key: str, *, to_write: bool) -> Shelf:
        root = store_folder()
        try:
            make_private(root)
            if to_write:
                make_private(root / key)
                tempfile.TemporaryFile(dir=root / key).close()
        except OSError as error:
            self._notify(
                f"Compiled blocks will not be kept, since {root} cannot be used ({error.strerror or error}). "
                "Set HOTBLOCKS_CACHE to a folder of your own."
            )
            root = _temporary_store()
        return Shelf(root, key)

    def _explain_miss(self, search: _Search, request: Request) -> str:
        for entry, fault in search.unsound.items():
            self._notify(f"Rebuilding the stored graph of {request.name}: {fault}.")
            entry.remove()
        if search.unsound:
            return "its stored graph was unsound"
        if search.failed_guard:
            return f"the stored graph needs {search.failed_guard}"
        if search.stale:
            self._notify(f"Rebuilding the stored graph of {request.name}: {search.stale}.")
            return search.stale
        if len(set().union(*self._scalar_variants[request.block.key, request.call.form].values())) > 1:
            return "a Python number or string among its arguments has a new value"
        return "not in the store yet"

    def _publish(self, shelf: Shelf, draft: Path, facts: dict[str, Any]) -> None:
        try:
            shelf.publish(draft, facts)
        except OSError as error:
            self._notify(f"A compiled block could not be kept in {shelf.folder.parent} ({error.strerror}).")


def _search(shelf: Shelf, request: Request) -> _Search:
    search = _Search()
    for entry in shelf.entries():
        try:
            facts = entry.read()
            if facts is None:
                search.stale = "it is in the format of another hotblocks release"
            elif changed := [name for name, now in request.built_with.items() if facts["built_with"].get(name) != now]:
                search.stale = f"it is stale, since {' and '.join(changed)} changed"
            elif guard := failed_guard(facts["guards"], request.call):
                search.failed_guard = guard
            else:
                entry.check_files(facts)
                search.graph = _load(entry, facts, request)
                break
        except UnsoundEntryError as fault:
            search.unsound[entry] = str(fault)
    return search


def _load(entry: Entry, facts: dict[str, Any], request: Request) -> Graph:
    try:
        return Graph(BACKENDS[request.backend].load(entry.folder), facts, request.device)
    except Exception as error:
        raise UnsoundEntryError(f"it does not load here ({first_line(error)})") from error


@functools.cache
def _temporary_store() -> Path:
    folder = Path(tempfile.mkdtemp(prefix="hotblocks-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


@contextlib.contextmanager
def _progress(message: str) -> Iterator[None]:
    start = time.perf_counter()
    _log.info("%s", message, extra={"phase": "start"})
    outcome = "Stopped after"
    try:
        yield
        outcome = "That took"
    finally:
        _log.info("%s %.0f s.", outcome, time.perf_counter() - start, extra={"phase": "end"})
