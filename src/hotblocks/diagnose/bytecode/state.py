"""The state of one path through the code: its symbolic stack, and where its statements go."""

from __future__ import annotations

import ast
from dataclasses import dataclass, field, replace
from typing import Any


@dataclass(frozen=True)
class Fixed:
    """A name whose value does not change: a temporary, an import, or one of Dynamo's globals."""

    name: str


@dataclass(frozen=True)
class Local:
    """A variable that is bound. It is copied to a temporary before it changes."""

    name: str


@dataclass(frozen=True)
class ClosureCell:
    """The cell of a variable that an inner function shares, rather than the variable's value."""

    name: str


@dataclass(frozen=True)
class Spread:
    """`*copy` or `**copy` in a display. Nothing else holds the copy, so it may be read at any time."""

    copy: Fixed


@dataclass(frozen=True)
class Const:
    """A constant of the code object. Two are equal only if they are the same object."""

    value: Any

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Const) and self.value is other.value


@dataclass(eq=False)
class LazyDisplay:
    """A list, tuple or dict, not built until something needs it. Dynamo builds many only to move values about."""

    kind: type


@dataclass(eq=False)
class Marker:
    """Something on the stack that Python source has no expression for."""

    what: str
    detail: Any = None


Value = Fixed | Local | ClosureCell | Spread | Const | LazyDisplay | Marker
NULL = Marker("an empty stack slot")
HIDDEN = Marker("the interpreter's own state")
STORED = Marker("a value that is already stored")


@dataclass(eq=False)
class Path:
    """One route through the code's jumps, as far as the instruction `at`."""

    at: int
    bodies: tuple[list[ast.stmt], ...]  # the blocks that it is in, outermost first
    bound: frozenset[str]
    stack: list[Value] = field(default_factory=list)
    # A display's items (for a dict, keys and values in turn), or its name once it is built.
    displays: dict[LazyDisplay, tuple[Value, ...] | Fixed] = field(default_factory=dict)
    renamed: dict[str, str] = field(default_factory=dict)  # the variables of inlined comprehensions

    @property
    def body(self) -> list[ast.stmt]:
        return self.bodies[-1]

    def fork(self, at: int, *bodies: list[ast.stmt]) -> Path:
        stack, displays = list(self.stack), dict(self.displays)
        return replace(self, at=at, bodies=(*self.bodies, *bodies), stack=stack, displays=displays)

    def pop(self, count: int) -> list[Value]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def display(self, kind: type, items: list[Value]) -> LazyDisplay:
        display = LazyDisplay(kind)
        self.displays[display] = tuple(items)
        return display

    def items(self, value: Value, *kinds: type, spreads: bool = False) -> list[Value] | None:
        """The items of a value of one of these kinds, if they are known."""
        if isinstance(value, Const) and type(value.value) is tuple and tuple in kinds:
            return [Const(item) for item in value.value]
        items = self.displays[value] if isinstance(value, LazyDisplay) and value.kind in kinds else None
        if isinstance(items, tuple) and (spreads or not any(isinstance(item, Spread) for item in items)):
            return list(items)
        return None

    def holds(self, value: Value) -> bool:
        return any(held == value or (isinstance(held, tuple) and value in held) for held in self._held())

    def _held(self) -> list[Any]:
        return [*self.stack, *self.displays.values()]

    def substitute(self, old: Value, new: Value) -> None:
        self.stack = [new if value == old else value for value in self.stack]
        for display, items in self.displays.items():
            if isinstance(items, tuple) and old in items:
                self.displays[display] = tuple(new if item == old else item for item in items)

    def just_made(self, value: Value) -> ast.expr | None:
        """The expression of a temporary that the last statement set."""
        match self.body[-1:]:
            case [ast.Assign([ast.Name(name)], expression)] if Fixed(name) == value:
                return expression
        return None
