"""Notices cheaply that something which a graph was traced from has changed."""

from __future__ import annotations

import copy
import functools
import gc
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from itertools import chain
from operator import attrgetter, getitem, is_
from types import FunctionType, MappingProxyType
from typing import Any

from hotblocks._torch import dict_version

_WINDOWS_ON_DICTS: tuple[type, ...] = (type({}.keys()), type({}.values()), MappingProxyType)
_SAME_IF_EQUAL = (str, FunctionType)  # unlike 1 and 1.0
_getter = functools.cache(attrgetter)


class Watch:
    """Tells whether any of some objects has changed. It runs before every block call, so its usual loops are in C.

    What a plain dict holds is compared only once the dict's version says that it has been written to.
    """

    def __init__(self) -> None:
        self._empty: list[Collection[Any]] = []
        self._collections: list[Collection[Any]] = []
        self._copies: list[Collection[Any]] = []
        self._dicts: dict[int, dict[Any, Any]] = {}
        self._versions: list[int] = []
        self._in_dicts, self._elsewhere = _Contents(), _Contents()
        self._attributes: dict[Callable[[Any], Any], tuple[list[Any], list[Any]]] = {}
        self._measured: dict[Callable[[Any], Any], tuple[list[Any], list[Any]]] = {}

    def add_members(self, view: Collection[Any]) -> None:
        """Watch all that a list, a set or a live view of a dict holds."""
        if not view:  # Most are. Besides, since Python 3.12 an empty dict keeps its version when another is merged in.
            self._empty.append(view)
        elif type(view) in (list, set) and all(type(member) in _SAME_IF_EQUAL for member in view):
            self._collections.append(view)
            self._copies.append(copy.copy(view))
        else:
            self._contents_for(view).add_members(view)

    def add_reading(self, read: Callable[[], Iterable[Any]]) -> None:
        """Watch all that `read` returns, for objects that offer no live view."""
        self._elsewhere.add_members(_Reading(read))

    def add_entry(self, table: Mapping[str, Any], key: str) -> None:
        self._contents_for(table).add_entry(table, key)

    def add_attribute(self, owner: Any, name: str) -> None:
        _add(self._attributes, _getter(name), owner)

    def add_measure(self, measure: Callable[[Any], Any], subject: Any) -> None:
        """Watch `measure(subject)`, such as its `len` or `type`, by equality."""
        _add(self._measured, measure, subject)

    def changed(self) -> bool:
        if any(self._empty) or self._elsewhere.changed():
            return True
        if self._dicts and (versions := list(map(dict_version, self._dicts.values()))) != self._versions:
            if self._in_dicts.changed():
                return True
            self._versions = versions
        for measure, (subjects, results) in self._measured.items():
            if list(map(measure, subjects)) != results:
                return True
        try:
            for read, (owners, values) in self._attributes.items():
                if not all(map(is_, map(read, owners), values)):
                    return True
            return self._collections != self._copies
        except ValueError:  # a deleted variable's cell, or an array where a string was
            return True

    def _contents_for(self, holder: Any) -> _Contents:
        table = gc.get_referents(holder)[0] if type(holder) in _WINDOWS_ON_DICTS else holder
        # An OrderedDict keeps its version when it is reordered.
        if type(table) is not dict or not versions_follow_attributes():
            return self._elsewhere
        self._dicts[id(table)] = table
        return self._in_dicts


class _Contents:
    """The members of some collections and the entries of some tables, remembered by identity."""

    def __init__(self) -> None:
        self._views: list[Iterable[Any]] = []
        self._members: list[Any] = []
        self._tables: list[Mapping[str, Any]] = []
        self._keys: list[str] = []
        self._entries: list[Any] = []

    def add_members(self, view: Iterable[Any]) -> None:
        self._views.append(view)
        self._members.extend(view)

    def add_entry(self, table: Mapping[str, Any], key: str) -> None:
        self._entries.append(table[key])
        self._tables.append(table)
        self._keys.append(key)

    def changed(self) -> bool:
        if self._views:
            members = list(chain.from_iterable(self._views))
            if len(members) != len(self._members) or not all(map(is_, members, self._members)):
                return True
        try:
            return bool(self._keys) and not all(map(is_, map(getitem, self._tables, self._keys), self._entries))
        except KeyError:
            return True


class _Reading:
    """A function's results as an iterable, which calls the function each time."""

    def __init__(self, read: Callable[[], Iterable[Any]]) -> None:
        self._read = read

    def __iter__(self) -> Iterator[Any]:
        return iter(self._read())


@functools.cache
def versions_follow_attributes() -> bool:
    """Whether setting an attribute changes the version of an object's dict. In early Python 3.13 it does not."""

    class Probe:
        """An object with one attribute."""

        def __init__(self) -> None:
            self.value = 0

    probe = Probe()
    before = dict_version(vars(probe))
    probe.value = 1
    return dict_version(vars(probe)) != before


def _add(groups: dict[Any, tuple[list[Any], list[Any]]], read: Callable[[Any], Any], subject: Any) -> None:
    result = read(subject)
    subjects, results = groups.setdefault(read, ([], []))
    subjects.append(subject)
    results.append(result)
