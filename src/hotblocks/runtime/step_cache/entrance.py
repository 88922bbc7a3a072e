"""Stands in for the `forward` of a denoiser with a step cache, and of its ControlNets, outside gates and runners."""

from __future__ import annotations

import inspect
import re
import threading
from collections import deque
from typing import Any

import torch
from torch import Tensor, nn

from hotblocks import _torch
from hotblocks._torch import pytree
from hotblocks.runtime.forwards import Envelope, envelope_of, own_forward
from hotblocks.runtime.step_cache.cache import MOST_BRANCHES, Conditions, StepCache, Turn, l1_norms
from hotblocks.runtime.step_cache.readings import Reading, read_arguments
from hotblocks.runtime.training import needs_gradients
from hotblocks.survey import unwrap

TIMESTEP_NAMES = ("timestep", "timesteps", "t", "timestep_ratio", "time", "sigma")
_CONTROL = re.compile("controlnet_.*(samples|states)|additional_residual")
# Arguments that move with the steps, besides the first: times, and other latents. A change in any other is a setting's.
_MOVING = re.compile(
    r"(?!timestep_cond)(.*(time(?!_ids)|sigma|step_index).*|t|sca|sample|(audio_)?hidden_states|(local_)?latents"
    r"|(action|decoder_input|sound|vision)_tokens)"
)


def parameter_names(model: nn.Module) -> list[str]:
    return list(inspect.signature(own_forward(model)).parameters)


def timestep_name(model: nn.Module) -> str | None:
    names = parameter_names(model)
    return next((name for name in TIMESTEP_NAMES if name in names), None)


def _control_sizes(given: dict[str, Any]) -> Tensor | None:
    leaves = pytree.tree_leaves([value for name, value in given.items() if _CONTROL.search(name)])
    signals = [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.is_floating_point()]
    return torch.stack(l1_norms(*signals)) if signals else None


def _steady_arguments(given: dict[str, Any], first: str) -> Reading:
    moving = [name for name in given if name == first or _MOVING.fullmatch(name) or _CONTROL.search(name)]
    return read_arguments({name: value for name, value in given.items() if name not in moving})


class _Calls(threading.local):
    def __init__(self) -> None:
        self.readings: deque[Reading] = deque(maxlen=MOST_BRANCHES)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Calls, ()


class ControlEntrance(Envelope):
    """Notes a ControlNet's scale and image for the denoiser, which sees only a result that changes at every step."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self._names, self._calls = module, parameter_names(module), _Calls()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            torch.compiler.disable(self._note)(args, kwargs)
        else:
            self._note(args, kwargs)
        return self.inner(*args, **kwargs)

    def _note(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not (_torch.is_being_traced() or needs_gradients(self.module, args, kwargs)):
            given = {**dict(zip(self._names, args, strict=False)), **kwargs}
            self._calls.readings.append(_steady_arguments(given, self._names[0]))

    def take(self) -> Reading:
        """The arguments of this thread's calls since it was last asked."""
        taken = [value for reading in self._calls.readings for value in reading]
        self._calls.readings.clear()
        return taken


def _control_entrances(pipeline: Any) -> list[ControlEntrance]:
    models = [unwrap(each) for each in getattr(pipeline, "__dict__", {}).values() if isinstance(each, nn.Module)]
    return [envelope for envelope in map(envelope_of, models) if isinstance(envelope, ControlEntrance)]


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
        shapes = [
            (leaf.shape, leaf.dtype, leaf.device) for leaf in pytree.tree_leaves(given) if isinstance(leaf, Tensor)
        ]
        controls = _control_entrances(cache.pipeline)
        of_controls = [value for control in controls for value in control.take()]
        conditions = Conditions(shapes, _steady_arguments(given, self._names[0]), _control_sizes(given), of_controls)
        models = [self.module, *(control.module for control in controls)]
        return cache.run(lambda turn: self.attempt(turn, args, kwargs), times, conditions, models)

    def attempt(self, turn: Turn | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[bool, Any]:
        """Whether the result is sound, and the result."""
        self.cache.current.turn = turn
        try:
            result = self.inner(*args, **kwargs)
        finally:
            self.cache.current.turn = None
        return turn is None or turn.walk is None or turn.walk.finish(result), result
