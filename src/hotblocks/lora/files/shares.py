"""Divides a LoRA among those who apply it: the pipeline's own loader, peft, and our layer for the rest."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from hotblocks.lora.files.changes import LayerChange
from hotblocks.lora.files.target import Target


@dataclass
class Shares:
    """A LoRA's tensors, divided by who applies them."""

    state: dict[str, Tensor] = field(default_factory=dict)  # as diffusers saves it, with every alpha equal to its rank
    # By component. For each text encoder that the pipeline's own loader leaves out, its factors as peft takes them.
    left_out: dict[str, dict[str, Tensor]] = field(default_factory=dict)
    changes: dict[str, dict[str, LayerChange]] = field(
        default_factory=dict
    )  # by component and layer: all but plain factors


def divide(placed: Mapping[str, LayerChange], target: Target) -> Shares:
    by_component: dict[str, dict[str, LayerChange]] = defaultdict(dict)
    for name, change in placed.items():
        by_component[name.partition(".")[0]][name] = change
    shares = Shares()
    for component, changes in by_component.items():
        is_loadable = component in target.pipeline_class._lora_loadable_modules
        plain = {name: change for name, change in changes.items() if _is_plain(name, change, target)}
        # peft gives lengths, or biases, to all of a model's adapted layers or to none. It fuses a bias only into one.
        if not all("magnitude" in change.tensors for change in plain.values()):
            plain = {name: change for name, change in plain.items() if "magnitude" not in change.tensors}
        roles = {"down", "up", "magnitude"}
        if any("bias" in each.tensors and each.tensors["bias"].any() for each in plain.values()):
            is_dora = any("magnitude" in change.tensors for change in plain.values())
            roles |= {"bias"} if not is_dora and all(name in target.biased for name in plain) else set()
        state = _state_dict(plain, target, "bias" in roles, is_clip=is_loadable and "text_encoder" in component)
        for name, change in changes.items():
            rest = {role: tensor for role, tensor in change.tensors.items() if name not in plain or role not in roles}
            if "new_weight" in rest and _is_control_norm(name, target):
                state[f"{name}.weight"] = rest.pop("new_weight").flatten()
            if not (own := replace(change, tensors=rest)).is_zero:
                shares.changes.setdefault(component, {})[name.partition(".")[2]] = own
        if is_loadable:
            shares.state |= state
        elif state:
            shares.left_out[component] = {key.partition(".")[2]: tensor for key, tensor in state.items()}
    return shares


def _is_plain(name: str, change: LayerChange, target: Target) -> bool:
    roles, shape = change.tensors.keys(), target.shapes[name]
    if name in target.not_for_peft or (shape is not None and len(shape) == 1):
        return False
    return "up" in roles and roles <= {"down", "up", "magnitude", "bias", "new_bias"}


def _is_control_norm(name: str, target: Target) -> bool:
    """Whether Flux's loader puts this norm in whole, whatever the scale, as its Control LoRAs expect."""
    norms = getattr(target.pipeline_class, "_control_lora_supported_norm_keys", ())
    return name.startswith("transformer.") and name.rpartition(".")[2] in norms


def _state_dict(plain: Mapping[str, LayerChange], target: Target, with_bias: bool, is_clip: bool) -> dict[str, Tensor]:
    # diffusers does not read the rank of a text_projection, and gives it that of the text encoder's other layers.
    has_projection = any(name.endswith(".text_projection") for name in plain)
    least_rank = max(len(change.tensors["down"]) for change in plain.values()) if has_projection else 0
    state = {}
    for name, change in plain.items():
        down, up, kernel = change.tensors["down"], change.tensors["up"], (target.shapes[name] or ())[2:]
        if (missing := least_rank - len(down)) > 0:
            down = torch.cat([down, down.new_zeros(missing, down.shape[1])])
            up = torch.cat([up, up.new_zeros(len(up), missing)], dim=1)
        halves = ("lora_A", "lora_B")
        if is_clip and not name.endswith("_proj"):
            halves = ("lora_linear_layer.down", "lora_linear_layer.up")  # diffusers takes peft's only in attention
        state[f"{name}.{halves[0]}.weight"] = down.reshape(len(down), -1, *kernel)
        state[f"{name}.{halves[1]}.weight"] = up.reshape(*up.shape, *[1] * len(kernel))
        if with_bias:
            state[f"{name}.lora_B.bias"] = change.tensors.get("bias", up.new_zeros(len(up)))
        if "magnitude" in change.tensors:
            lengths = change.tensors["magnitude"]
            state[f"{name}.lora_magnitude_vector"] = lengths.reshape(1, -1, *[1] * len(kernel)) if kernel else lengths
    return state
