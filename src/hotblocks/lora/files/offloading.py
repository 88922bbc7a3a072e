"""Takes diffusers' offloading off a pipeline while layers are added."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn


@contextmanager
def without_offloading(pipe: Any, models: Iterable[nn.Module]) -> Iterator[None]:
    """As diffusers does: an offloading hook knows only the weights that were there when it was made."""
    from diffusers.hooks.group_offloading import _maybe_remove_and_reapply_group_offloading

    by_model, by_layer, by_group = pipe._optionally_disable_offloading(pipe)
    try:
        yield
    finally:
        if by_model:
            pipe.enable_model_cpu_offload()
        elif by_layer:
            pipe.enable_sequential_cpu_offload()
        elif by_group:
            for model in models:
                _maybe_remove_and_reapply_group_offloading(model)
