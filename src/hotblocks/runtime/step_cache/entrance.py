"""Stands in for the `forward` of a denoiser that has a step cache, outside its gate and runner."""

from __future__ import annotations

import inspect
import re
from typing import Any

import torch
from torch import Tensor, nn

from hotblocks import _torch
from hotblocks._torch import pytree
from hotblocks.runtime.forwards import Envelope, own_forward
from hotblocks.runtime.step_cache.cache import Conditions, StepCache, Turn, l1_norms
from hotblocks.runtime.training import needs_gradients

TIMESTEP_NAMES = ("timestep", "timesteps", "t", "timestep_ratio", "time", "sigma")
_PROMPT = "encoder_hidden_states"
_CONTROL = re.compile("controlnet|additional_residual")


def parameter_names(model: nn.Module) -> list[str]:
    return list(inspect.signature(own_forward(model)).parameters)


def timestep_name(model: nn.Module) -> str | None:
    names = parameter_names(model)
    return next((name for name in TIMESTEP_NAMES if name in names), None)


def _control_size(given: dict[str, Any]) -> float:
    leaves = pytree.tree_leaves([value for name, value in given.items() if _CONTROL.search(name)])
    signals = [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.is_floating_point()]
    return sum(l1_norms(*signals)) if signals else 0.0


class Entrance(Envelope):
    def __init__(self, module: nn.Module, cache: StepCache) -> None:
        self.module, self.cache = module, cache
        self._names, self._timestep = parameter_names(module), timestep_name(module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(self._call)(args, kwargs)
        return self._call(args, kwargs)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        cache = self.cache
        if cache.current.turn is not None:  # The model is calling itself.
            return self.inner(*args, **kwargs)
        given = {**dict(zip(self._names, args, strict=False)), **kwargs}
        if _torch.is_being_traced() or needs_gradients(self.module, args, kwargs):
            cache.session.notify("The step cache skips nothing while gradients are on, or the model is being traced.")
            return self.inner(*args, **kwargs)
        times = [time for time in pytree.tree_leaves(given.get(str(self._timestep))) if time is not None]
        if not times:
            cache.session.notify(f"The step cache skips nothing in a call without `{self._timestep}`.")
            return self.inner(*args, **kwargs)
        # Tokens that are given, such as a video's first frame, stay at zero.
        timestep = max(float(torch.as_tensor(time).max()) for time in times)
        shapes = [
            (leaf.shape, leaf.dtype, leaf.device) for leaf in pytree.tree_leaves(given) if isinstance(leaf, Tensor)
        ]
        conditions = Conditions(shapes, given.get(_PROMPT), _control_size(given))
        return cache.run(lambda turn: self.attempt(turn, args, kwargs), timestep, conditions)

    def attempt(self, turn: Turn | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[bool, Any]:
        """Whether the result is sound, and the result."""
        self.cache.current.turn = turn
        try:
            result = self.inner(*args, **kwargs)
        finally:
            self.cache.current.turn = None
        return turn is None or turn.walk is None or turn.walk.finish(result), result
