"""Gives a call's `scale` to the adapters of a text encoder, which most pipelines do not."""

from __future__ import annotations

import inspect
import warnings
from functools import partial
from typing import Any

from torch import nn

from hotblocks.errors import HotblocksWarning
from hotblocks.model.blocks import find_units

_ATTRIBUTE = "_hotblocks_call_scale"


class _CallScale:
    """Hooks that multiply a text encoder's LoRA scales by the running call's `scale`, and set them back."""

    def __init__(self, encoder: nn.Module) -> None:
        self._scaled_by: set[type] = set()
        self._changes: list[tuple[dict[str, float], str, float, float]] = []
        # On each unit, since some pipelines call a text encoder's parts and not the whole.
        self.handles = [
            handle
            for unit in find_units(encoder)
            if _layers(unit.module)
            for handle in (
                unit.module.register_forward_pre_hook(self._apply),
                unit.module.register_forward_hook(self._undo, always_call=True),
            )
        ]
        # A pipeline that scales this encoder itself does so to every layer, so watching one is enough.
        watched = _layers(encoder)[0]
        watched.scale_layer = partial(self._scale_layer, watched)

    def _scale_layer(self, layer: Any, scale: float) -> None:
        self._scaled_by.add(type(_running_call()[0]))
        type(layer).scale_layer(layer, scale)

    def _apply(self, unit: nn.Module, _: object) -> None:
        self._undo()  # Ctrl-C skips the hook that does.
        layers, (pipe, scale) = _layers(unit), _running_call()
        if pipe is None or not any(layer.scaling for layer in layers):
            return
        reached = (getattr(pipe, name, None) for name in pipe._lora_loadable_modules)
        if not any(getattr(model, _ATTRIBUTE, None) is self for model in reached):
            warnings.warn(
                f"This {type(pipe).__name__} shares a text encoder with a LoRA that its set_adapters, fuse_lora and "
                "unload_lora_weights do not reach. Call hotblocks.optimize on it before you use those.",
                HotblocksWarning,
                stacklevel=1,
            )
        if type(pipe) not in self._scaled_by:
            tables = [layer.scaling for layer in layers]
            self._changes = [(table, name, old, old * scale) for table in tables for name, old in table.items()]
            for table, name, _old, new in self._changes:
                table[name] = new

    def _undo(self, *_: object) -> None:
        for table, name, old, new in self._changes:
            if table.get(name) == new:
                table[name] = old
        self._changes = []


def install(encoder: nn.Module) -> None:
    uninstall(encoder)
    if _layers(encoder):
        vars(encoder)[_ATTRIBUTE] = _CallScale(encoder)


def uninstall(encoder: nn.Module) -> None:
    if (earlier := vars(encoder).pop(_ATTRIBUTE, None)) is not None:
        for handle in earlier.handles:
            handle.remove()
        for layer in _layers(encoder):
            vars(layer).pop("scale_layer", None)


def is_in_use(encoder: nn.Module) -> bool:
    return _ATTRIBUTE in vars(encoder) and bool(_layers(encoder))


def _layers(module: nn.Module) -> list[Any]:
    from peft.tuners.lora import LoraLayer

    from hotblocks.lora.files.layer import DeltaLayer

    return [layer for layer in module.modules() if isinstance(layer, LoraLayer | DeltaLayer)]


def _running_call() -> tuple[Any, float]:
    """The pipeline whose call this thread is in, and that call's scale.

    It is read from the stack: `__call__` cannot be replaced on an instance, and the copy of the keywords that a
    pipeline keeps outlives the call, so that it would also scale a later `encode_prompt`, or another pipeline.
    """
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name == "__call__" and hasattr(frame.f_locals.get("self"), "_lora_loadable_modules"):
            arguments = {**frame.f_locals.get("kwargs", {}), **frame.f_locals}
            given = [value for name, value in arguments.items() if name.endswith("attention_kwargs") and value]
            scale = given[0].get("scale") if given else None
            return arguments["self"], 1.0 if scale is None else scale
    return None, 1.0
