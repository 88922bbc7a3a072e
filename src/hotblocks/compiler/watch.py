"""Notice cheaply that something which a graph was traced from has changed."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain
from operator import getitem, is_
from typing import Any


class Watch:
    """Remembers objects by identity. `changed` runs before every block call, so its usual loops are all in C."""

    def __init__(self) -> None:
        self._views: list[Iterable[Any]] = []
        self._members: list[Any] = []
        self._lookups: dict[Callable[[Any, str], Any], tuple[list[Any], list[str], list[Any]]] = {}
        self._measured: dict[Callable[[Any], Any], tuple[list[Any], list[Any]]] = {}

    def add_members(self, view: Iterable[Any]) -> None:
        """Watch all that a list, a set or a live view of a dict holds."""
        self._views.append(view)
        self._members.extend(view)

    def add_reading(self, read: Callable[[], Iterable[Any]]) -> None:
        """Watch all that `read` returns, for objects that offer no live view."""
        self.add_members(_Reading(read))

    def add_entry(self, table: Mapping[str, Any], key: str) -> None:
        self._add_lookup(getitem, table, key)

    def add_attribute(self, owner: Any, name: str) -> None:
        self._add_lookup(getattr, owner, name)

    def add_measure(self, measure: Callable[[Any], Any], subject: Any) -> None:
        """Watch `measure(subject)`, such as its `len` or `type`, by equality."""
        subjects, results = self._measured.setdefault(measure, ([], []))
        subjects.append(subject)
        results.append(measure(subject))

    def changed(self) -> bool:
        members = list(chain.from_iterable(self._views))
        if len(members) != len(self._members) or not all(map(is_, members, self._members)):
            return True
        if any(list(map(measure, subjects)) != results for measure, (subjects, results) in self._measured.items()):
            return True
        try:
            return not all(
                all(map(is_, map(look_up, owners, names), values))
                for look_up, (owners, names, values) in self._lookups.items()
            )
        except (KeyError, ValueError):  # a deleted entry, or a deleted variable's cell
            return True

    def _add_lookup(self, look_up: Callable[[Any, str], Any], owner: Any, name: str) -> None:
        value = look_up(owner, name)
        owners, names, values = self._lookups.setdefault(look_up, ([], [], []))
        owners.append(owner)
        names.append(name)
        values.append(value)


class _Reading:
    def __init__(self, read: Callable[[], Iterable[Any]]) -> None:
        self._read = read

    def __iter__(self) -> Iterator[Any]:
        return iter(self._read())
