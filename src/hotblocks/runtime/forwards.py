"""Standing in for a module's `forward`, under any hooks that it has."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from torch import nn


class StandIn:
    module: nn.Module
    inner: Callable[..., Any] | None = None  # what was there before, if not the class's own `forward`

    @property
    def __signature__(self) -> inspect.Signature:
        # Pipelines read `forward`'s parameters to decide what to pass.
        return inspect.signature(self.inner or own_forward(self.module))

    @property
    def __code__(self) -> Any:
        # Dynamo reads it of an fx module's `forward`.
        return type(self.module).forward.__code__

    @property
    def __func__(self) -> Callable[..., Any]:
        """accelerate binds its mixed precision round this. Round a plain callable, a copy would run the original."""

        def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            own = self if module is self.module else vars(module).get("_original_forward")
            return (own if isinstance(own, StandIn) else own_forward(module))(*args, **kwargs)

        vars(forward)["__signature__"] = inspect.signature(type(self.module).forward)
        return forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError


class Envelope(StandIn):
    """Stays round a module's other stand-ins, which come and go inside it as they do inside a hook."""

    inner: Callable[..., Any]


def own_forward(module: nn.Module) -> Callable[..., Any]:
    return type(module).forward.__get__(module)


def stand_in_of(module: nn.Module) -> StandIn | None:
    return next((table[key] for table, key in _slots(module) if isinstance(table[key], StandIn)), None)


def envelope_of(module: nn.Module) -> Envelope | None:
    return next((table[key] for table, key in _outer_slots(module) if isinstance(table[key], Envelope)), None)


def is_replaced(module: nn.Module) -> bool:
    """Whether other code has replaced `forward` with a function that we cannot see into."""
    held = [table[key] for table, key in _slots(module)]
    return bool(held) and not stand_in_of(module) and own_forward(module) not in held


def put_innermost(stand_in: StandIn) -> bool:
    """False if `forward` is replaced."""
    module = stand_in.module
    vars(module).setdefault("forward", own_forward(module))
    replaced = stand_in_of(module) or own_forward(module)
    slots = [(table, key) for table, key in _slots(module) if table[key] == replaced]
    for table, key in slots:
        table[key] = stand_in
    if isinstance(replaced, StandIn):
        stand_in.inner = replaced
    return bool(slots)


def put_outermost(stand_in: StandIn) -> None:
    stand_in.inner, vars(stand_in.module)["forward"] = stand_in.module.forward, stand_in


def put_round(envelope: Envelope) -> None:
    envelope.inner = own_forward(envelope.module)
    if not put_innermost(envelope):
        put_outermost(envelope)


def remove(model: nn.Module, kind: type[StandIn] = StandIn) -> None:
    """Take every stand-in of a kind out of a model."""
    for module in model.modules():
        for table, key in (*_slots(module), *_outer_slots(module)):
            while isinstance(found := table.get(key), kind):
                if found.inner in (None, own_forward(module)) and table is vars(module) and key == "forward":
                    del table[key]
                else:
                    table[key] = found.inner or own_forward(module)


def _slots(module: nn.Module) -> list[tuple[dict[str, Any], str]]:
    slots = _outer_slots(module)
    return [(vars(table[key]), "inner") if isinstance(table[key], Envelope) else (table, key) for table, key in slots]


def _outer_slots(module: nn.Module) -> list[tuple[dict[str, Any], str]]:
    """Where a module's `forward` can be: on it, or wherever accelerate's and diffusers' hooks keep what they wrap."""
    slots = [(vars(module), "forward"), (vars(module), "_old_forward")]
    for link in getattr(vars(module).get("_diffusers_hook"), "_fn_refs", ()):
        slots += [(vars(link), "forward"), (vars(link), "original_forward")]
    return [(table, key) for table, key in slots if key in table]
