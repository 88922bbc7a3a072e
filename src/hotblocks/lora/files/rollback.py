"""Undoes a load that failed halfway. Deleting the adapter would leave peft's wrappers, and the others switched off."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn


@contextmanager
def undone_on_error(
    models: Mapping[str, nn.Module], overwritten_adapter: str | None, keys: Collection[str]
) -> Iterator[None]:
    """Holds references, and copies only the weights that get written over: by a hot swap, or by one of `keys`."""
    attributes = [vars(module) for model in models.values() for module in model.modules()]
    # Flux's loader notes in the config that it has widened the input layer.
    attributes += [vars(model.config) for model in models.values() if isinstance(getattr(model, "config", None), dict)]
    containers = [*attributes, *(value for each in attributes for value in each.values() if isinstance(value, dict))]
    # Subclasses such as diffusers' frozen configs are replaced, never changed.
    contents = [(each, dict(each)) for each in containers if type(each).__module__ in ("builtins", "collections")]
    named: list[tuple[str, Any]] = [item for name, model in models.items() for item in model.named_parameters(name)]
    trained = [(weight, weight.requires_grad) for _, weight in named]
    swapped = [item for item in named if overwritten_adapter and f".{overwritten_adapter}." in item[0]]
    values = [(weight, weight.detach().clone()) for name, weight in swapped if "lora_" in name]
    values += [(weight, weight.detach().clone()) for name, weight in named if name.replace(".base_layer", "") in keys]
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
