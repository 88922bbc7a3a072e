"""Notice cheaply that something which a graph was traced from has changed."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from itertools import chain
from operator import getitem, is_
from typing import Any


class Watch:
    """Remembers objects by identity. `changed` runs before every block call, so its loops are all in C."""

    def __init__(self) -> None:
        self._views: list[Iterable[Any]] = []
        self._members: list[Any] = []
        self._tables: list[Mapping[str, Any]] = []
        self._keys: list[str] = []
        self._values: list[Any] = []
        self._measured: dict[Callable[[Any], Any], tuple[list[Any], list[Any]]] = {}

    def add_members(self, view: Iterable[Any]) -> None:
        """Watch all that a list, a set or a live view of a dict holds."""
        self._views.append(view)
        self._members.extend(view)

    def add_entry(self, table: Mapping[str, Any], key: str) -> None:
        self._tables.append(table)
        self._keys.append(key)
        self._values.append(table[key])

    def add_measure(self, measure: Callable[[Any], Any], subject: Any) -> None:
        """Watch `measure(subject)`, such as its `len` or `type`."""
        subjects, results = self._measured.setdefault(measure, ([], []))
        subjects.append(subject)
        results.append(measure(subject))

    def changed(self) -> bool:
        if any(list(map(measure, subjects)) != results for measure, (subjects, results) in self._measured.items()):
            return True
        members = list(chain.from_iterable(self._views))
        if len(members) != len(self._members) or not all(map(is_, members, self._members)):
            return True
        try:
            return not all(map(is_, map(getitem, self._tables, self._keys), self._values))
        except KeyError:
            return True
