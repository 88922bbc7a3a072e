"""Other libraries' hooks that move or cast weights. Two owners of one weight would undo each other's work."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from hotblocks.errors import HotblocksError

_DIFFUSERS_HOOKS = {
    "group_offloading": "enable_group_offload(...) or apply_group_offloading(...)",
    "layerwise_casting": "enable_layerwise_casting(...)",
}
_ACCELERATE_LINE = "enable_model_cpu_offload(), enable_sequential_cpu_offload() or accelerate's own offloading"


def refuse(components: Mapping[str, nn.Module], *, accelerate_too: bool) -> None:
    for name, component in components.items():
        if line := _line_to_delete(component, accelerate_too):
            raise HotblocksError(
                f"{name} has hooks that move or cast its weights, which conflicts with `memory`. "
                f"Delete the line that has {line}."
            )


def has_hooks(model: nn.Module) -> bool:
    return any(vars(layer).keys() & {"_hf_hook", "_diffusers_hook"} for layer in model.modules())


def execution_device(components: Iterable[nn.Module]) -> torch.device | None:
    """Where accelerate's hooks, if there are any, send the work."""
    hooks = [vars(module).get("_hf_hook") for component in components for module in component.modules()]
    devices = (getattr(hook, "execution_device", None) for hook in hooks)
    return next((torch.device(device) for device in devices if device is not None), None)


def take_over(model: Any, components: Iterable[nn.Module]) -> None:
    """Removes accelerate's offloading hooks, which gives the modules their weights back."""
    from accelerate.hooks import remove_hook_from_module

    if hasattr(model, "remove_all_hooks"):
        model.remove_all_hooks()  # or else the pipeline would add them again after its next call
    for component in components:
        remove_hook_from_module(component, recurse=True)


def _line_to_delete(model: nn.Module, accelerate_too: bool) -> str | None:
    if len(set(getattr(model, "hf_device_map", {}).values())) > 1:
        return "device_map=..."
    for module in model.modules():
        hooks = getattr(vars(module).get("_diffusers_hook"), "hooks", ())
        if line := next((line for hook, line in _DIFFUSERS_HOOKS.items() if hook in hooks), None):
            return line
        if hook := vars(module).get("_hf_hook"):
            if torch.device("meta") in getattr(hook, "original_devices", {}).values():
                return "device_map=..."  # Its weights never were in memory, so removing it cannot bring them back.
            if accelerate_too:
                return _ACCELERATE_LINE
    return None
