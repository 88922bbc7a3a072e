"""What has to be known of a model to fit a LoRA to it. A checkpoint's headers are enough."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from hotblocks import _torch
from hotblocks.lora.files.changes import Shape
from hotblocks.lora.files.names import without_compile_prefix

FUSED = {
    "to_qkv": ("to_q", "to_k", "to_v"),
    "to_kv": ("to_k", "to_v"),
    "to_added_qkv": ("add_q_proj", "add_k_proj", "add_v_proj"),
}


@dataclass(frozen=True)
class Target:
    """The names and shapes of a pipeline's layers, each named "component.layer"."""

    name: str
    pipeline_class: Any
    shapes: Mapping[str, Shape | None]  # each layer's weight; None where quantising packed it
    unet_config: Any = None  # kohya's numbering of blocks is translated by the UNet's depth
    denoiser_class: str | None = None
    biased: Collection[str] = ()
    # Only a model that has been built tells these.
    not_for_peft: Collection[str] = ()  # layers with a matrix for a weight that peft's LoRA does not take as one
    closed: Mapping[str, str] = field(default_factory=dict)  # layers that can take no change, and what they are
    absent: Collection[str] | None = None  # components and layers that this variant does without


def of_pipeline(pipe: Any, models: Mapping[str, nn.Module], unreachable: Mapping[str, nn.Module]) -> Target:
    """The target for a loaded pipeline. `unreachable` are text encoders that its methods would pass over."""
    shapes: dict[str, Shape | None] = {}
    closed: dict[str, str] = {}
    biased, not_for_peft = set(), set()
    absent = {name for name in pipe.config if name in vars(pipe) and vars(pipe)[name] is None}
    for component, model in {**models, **unreachable}.items():
        layers = {
            without_compile_prefix(name).replace(".base_layer", ""): layer  # The innermost comes last.
            for name, layer in model.named_modules(prefix=component)
            if ".lora_" not in name
        }
        embeddings = Counter(id(layer.weight) for layer in layers.values() if isinstance(layer, nn.Embedding))
        for name, layer in layers.items():
            members = vars(layer) | _torch.child_table(layer)
            absent |= {f"{name}.{child}" for child, value in members.items() if value is None}
            for fused, parts in FUSED.items():
                if members.get("fused_projections") and members.get(fused) is not None:
                    why = "layers that fuse_qkv_projections has replaced (load the LoRA and fuse it before that)"
                    closed |= {f"{name}.{part}": why for part in parts}
            shape = _shape(layer)
            for own, parameter in layer.named_parameters(recurse=False) if shape is None else ():
                path = name if own == "weight" else f"{name}.{own}"
                shapes[path], closed[path] = tuple(parameter.shape), "tables that are no layer's weight or bias"
            if shape is None:
                continue
            sharers = embeddings[id(_own_weight(layer))]
            if sharers and not isinstance(layer, nn.Embedding):
                absent.add(name)  # A language model's output layer, which has no part in encoding.
                continue
            shapes[name] = shape
            if sharers > 1:
                closed[name] = "embeddings that are tied to others"
            if component in unreachable:
                closed[name] = "a text encoder that torch.compile has wrapped (optimize it with hotblocks instead)"
            if getattr(layer, "bias", None) is not None:
                biased.add(name)
            if isinstance(layer, nn.Embedding) or getattr(layer, "groups", 1) != 1:
                not_for_peft.add(name)
    denoiser = models.get("unet", models.get("transformer"))
    config, kind = getattr(models.get("unet"), "config", None), denoiser and type(denoiser).__name__
    return Target(type(pipe).__name__, type(pipe), shapes, config, kind or None, biased, not_for_peft, closed, absent)


def _own_weight(layer: nn.Module) -> nn.Parameter | None:
    return dict(layer.named_parameters(recurse=False)).get("weight")


def _shape(layer: nn.Module) -> Shape | None:
    if isinstance(layer, nn.Linear):  # A quantised weight may have another shape.
        return layer.out_features, layer.in_features
    if isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Conv3d):
        return layer.out_channels, layer.in_channels // layer.groups, *layer.kernel_size
    weight = _own_weight(layer)
    is_norm = weight is not None and weight.ndim == 1
    return tuple(weight.shape) if weight is not None and (is_norm or isinstance(layer, nn.Embedding)) else None
