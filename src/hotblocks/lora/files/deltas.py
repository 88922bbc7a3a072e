"""Puts the changes that are not two plain factors into a model, as `DeltaLayer`s."""

from __future__ import annotations

import math
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from peft import LoraConfig
from peft.tuners.lora import LoraLayer
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn

from hotblocks.errors import HotblocksError, HotblocksWarning
from hotblocks.lora.files.changes import LayerChange, weight_change
from hotblocks.lora.files.layer import Delta, DeltaLayer
from hotblocks.lora.files.names import without_compile_prefix


def holds(model: nn.Module, adapter_name: str | None = None) -> bool:
    """Whether a model has a `DeltaLayer`: for that adapter, or at all."""
    layers = (layer for layer in model.modules() if isinstance(layer, DeltaLayer))
    return any(adapter_name is None or adapter_name in layer.scaling for layer in layers)


@contextmanager
def set_aside(models: Iterable[nn.Module]) -> Iterator[None]:
    """Takes our layers out while diffusers loads, since it finds weights by name. peft's then go inside ours."""
    places = [
        (parent, name, child)
        for model in models
        for parent in model.modules()
        for name, child in parent.named_children()
        if isinstance(child, DeltaLayer)
    ]
    for parent, name, layer in places:
        setattr(parent, name, layer.base_layer)
    try:
        yield
    finally:
        for parent, name, layer in places:
            layer.base_layer = getattr(parent, name)
            setattr(parent, name, layer)


def register(model: Any, adapter_name: str) -> None:
    """Adds the adapter to `peft_config`, by which diffusers knows it. Only plain factors have done so already."""
    vars(model).setdefault("peft_config", {}).setdefault(adapter_name, LoraConfig(target_modules=[]))
    vars(model)["_hf_peft_config_loaded"] = True


def activate(model: nn.Module, adapter_names: list[str]) -> None:
    for layer in model.modules():
        if isinstance(layer, BaseTunerLayer):
            layer.set_adapter(adapter_names)


def keep_swapped_alpha(model: nn.Module, adapter_name: str) -> None:
    """Updates alpha after peft's hot swap, or `set_adapters` would work the scaling out from the old one."""
    for layer in model.modules():
        if isinstance(layer, LoraLayer) and adapter_name in layer.scaling:
            rank = layer.r[adapter_name]
            divisor = math.sqrt(rank) if getattr(layer, "use_rslora", {}).get(adapter_name) else rank
            layer.lora_alpha[adapter_name] = float(layer.scaling[adapter_name]) * divisor


def disable_whole(models: Iterable[nn.Module], adapter_name: str) -> None:
    """Disables all of an adapter if part is. After `disable_lora`, old layers stay off and new ones start on."""
    layers = [layer for model in models for layer in model.modules() if isinstance(layer, LoraLayer | DeltaLayer)]
    own = [layer for layer in layers if adapter_name in layer.scaling]
    if any(layer.disable_adapters for layer in own):
        for layer in own:
            layer.enable_adapters(False)


def unfuse(model: nn.Module) -> None:
    """Unfuses every adapter. peft unfuses only its own layers when one is added, which would leave half fused."""
    if fused := [layer for layer in model.modules() if isinstance(layer, BaseTunerLayer) and layer.merged]:
        warnings.warn(
            "Loading a LoRA unfuses the earlier ones. To keep one fused, call unload_lora_weights after fuse_lora.",
            HotblocksWarning,
            stacklevel=1,
        )
        for layer in fused:
            layer.unmerge()


@torch.no_grad()
def insert(model: Any, changes: Mapping[str, LayerChange], adapter_name: str) -> None:
    paths = {without_compile_prefix(path): path for path, _ in model.named_modules()}
    layers = {name: _innermost(model.get_submodule(paths[name])) for name in changes}
    # By columns, the length of a DoRA on qkv is that of q, k and v together.
    squares: dict[str, Any] = defaultdict(float)
    for name, change in changes.items():
        if "dora_scale" in change.tensors and len(change.tensors["dora_scale"]) == 1:
            merged = _merged(layers[name], change).view(change.height, change.tensors["dora_scale"].shape[1], -1)
            squares[change.name] += merged.square().sum(dim=(0, 2))
    for name, change in changes.items():
        weight = layers[name].weight
        is_wide = weight.is_floating_point() and weight.element_size() > 1
        dtype, tensors = weight.dtype if is_wide else model.dtype, _as_added(layers[name], change, squares)
        with torch.inference_mode(False):
            own = {role: each.to(weight.device, dtype, copy=True).contiguous() for role, each in tensors.items()}
        wrapper = model.get_submodule(paths[name])
        if not isinstance(wrapper, DeltaLayer):
            parent, _, attribute = paths[name].rpartition(".")
            setattr(model.get_submodule(parent), attribute, wrapper := DeltaLayer(wrapper))
        wrapper.lora_deltas[adapter_name] = Delta(own, change.rows)
        wrapper.scaling[adapter_name] = 1.0


def _as_added(layer: Any, change: LayerChange, squares: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A change's tensors as additions: new values as differences from the layer's, and a DoRA's lengths as a gain."""
    tensors = dict(change.tensors)
    if "new_weight" in tensors:
        tensors["diff"] = tensors.pop("new_weight").float().cpu() - _weight(layer, change) + tensors.get("diff", 0)
    if "new_bias" in tensors:
        own = 0 if getattr(layer, "bias", None) is None else torch.empty(layer.bias.shape).copy_(layer.bias)
        tensors["bias"] = tensors.pop("new_bias").float().cpu() - own + tensors.get("bias", 0)
    if "bias" in tensors and not tensors["bias"].any():
        tensors = {role: tensor for role, tensor in tensors.items() if role != "bias"} or tensors
    lengths = tensors.pop("magnitude")[:, None] if "magnitude" in tensors else tensors.pop("dora_scale", None)
    if lengths is not None:
        own = (
            squares[change.name].sqrt() if change.name in squares else _merged(layer, change).norm(dim=1, keepdim=True)
        )
        gain = lengths.float().cpu() / (own + torch.finfo(torch.float32).eps) - 1
        kernel = change.matrix[1] // gain.shape[1] if change.matrix and change.name in squares else 1
        tensors["gain"] = gain.repeat_interleave(kernel, dim=1)
    return tensors


def _merged(layer: Any, change: LayerChange) -> Tensor:
    tensors = {role: tensor.float().cpu() for role, tensor in change.tensors.items()}
    return _weight(layer, change) + weight_change(tensors, change.rows)  # type: ignore[operator]


def _weight(layer: Any, change: LayerChange) -> Tensor:
    """A plain copy of a layer's weight, as a matrix."""
    weight = layer.weight
    if not weight.is_floating_point() or (len(weight), weight[0].numel()) != change.matrix:
        raise HotblocksError(
            f"The LoRA's {change.key} is a DoRA or a whole weight, which needs the layer's own weight, and another "
            "library has packed that. Load the model unquantised, or quantise it with hotblocks."
        )
    return torch.empty(weight.shape).copy_(weight).view(len(weight), -1)


def _innermost(layer: nn.Module) -> Any:
    return layer.get_base_layer() if isinstance(layer, BaseTunerLayer) else layer
