"""Undoes a load that failed halfway. Deleting the adapter would leave peft's wrappers, and the others switched off."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn


@contextmanager
def undone_on_error(models: Iterable[nn.Module], overwritten_adapter: str | None) -> Iterator[None]:
    """Holds references, and copies no weights but those of the adapter that a hot swap writes over."""
    models = list(models)
    attributes = [vars(module) for model in models for module in model.modules()]
    containers = [*attributes, *(value for each in attributes for value in each.values() if isinstance(value, dict))]
    # Subclasses such as diffusers' frozen configs are replaced, never changed.
    contents = [(each, dict(each)) for each in containers if type(each).__module__ in ("builtins", "collections")]
    named: list[tuple[str, Any]] = [item for model in models for item in model.named_parameters()]
    trained = [(weight, weight.requires_grad) for _, weight in named]
    swapped = [item for item in named if overwritten_adapter and f".{overwritten_adapter}." in item[0]]
    values = [(weight, weight.detach().clone()) for name, weight in swapped if "lora_" in name]
    try:
        yield
    except BaseException:
        for container, content in contents:
            container.clear()
            container.update(content)
        for weight, value in values:
            weight.data = value
        for weight, requires_grad in trained:
            if weight.requires_grad != requires_grad:
                weight.requires_grad_(requires_grad)
        raise
