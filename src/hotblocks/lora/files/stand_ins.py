"""Methods that are replaced on one pipeline, and never on its class."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any


class _StandIn:
    """A replacement for a pipeline's method. It holds the pipeline weakly, so `del pipe` still frees the weights.

    In `optimize(build()).load_lora_weights(...)` the pipeline is gone before the call. So this also holds the
    pipeline's attributes, and leaves them when the pipeline goes: they then last only as long as someone holds this.
    """

    def __init__(self, pipe: Any, method: str, function: Callable[..., object]) -> None:
        self._class, self._attributes, self._method, self._function = type(pipe), vars(pipe), method, function
        self._reference = weakref.ref(pipe, partial(_leave, vars(pipe)))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._pipe(), self._method, self._function)

    @property
    def __signature__(self) -> inspect.Signature:
        pipe = self._pipe()
        return inspect.signature(getattr(type(pipe), self._method).__get__(pipe))

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        self._function(self._pipe(), *args, **kwargs)

    def _pipe(self) -> Any:
        if (pipe := self._reference()) is None:
            pipe = object.__new__(self._class)
            pipe.__dict__ = self._attributes
        return pipe


def put(pipe: Any, method: str, function: Callable[..., object]) -> None:
    """Replaces a method with `function`, which takes the pipeline first. What the user has put there stays."""
    remove(pipe, method)  # A shallow copy has the original's.
    vars(pipe).setdefault(method, _StandIn(pipe, method, function))


def remove(pipe: Any, method: str) -> None:
    if isinstance(vars(pipe).get(method), _StandIn):
        del vars(pipe)[method]


def _leave(attributes: dict[str, Any], _: object, kind: type = _StandIn) -> None:
    """Removes a dead pipeline's stand-ins. `kind` is bound early, since at exit the module's names are gone."""
    for name in [name for name, value in attributes.items() if isinstance(value, kind)]:
        del attributes[name]
