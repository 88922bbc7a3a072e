"""Groups a LoRA's tensors by layer, however its keys are spelled."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hotblocks.lora.files.changes import LayerChange
from hotblocks.lora.files.formats import MalformedError, read_layer
from hotblocks.lora.files.names import flat_name, without_compile_prefix

_ADAPTER = r"(?:\.(?!weight$|alpha$)[^.]+)?"  # peft's own state dicts hold the adapter's name, usually "default"
_DOWN, _UP = rf"\.(?:lora_A{_ADAPTER}|lora_down|down)", rf"\.(?:lora_B{_ADAPTER}|lora_up|up)"
_FP8_SCALE = r"\.(?:weight_scale|scale_weight)"
_LYCORIS = "hada_w1_a hada_w1_b hada_w2_a hada_w2_b hada_t1 hada_t2 "
_LYCORIS += "lokr_w1_a lokr_w1_b lokr_w2_a lokr_w2_b lokr_w1 lokr_w2 lokr_t2"
_SAVED = rf"(?:\.base_layer|\.modules_to_save{_ADAPTER})?"
_ENDINGS = {
    "alpha": rf"(?:{_DOWN}(?:\.weight)?|{_UP}(?:\.weight)?)?[._](?:lora_|network_)?alpha(?:\.weight|\.default)?",
    "down_scale": _DOWN + _FP8_SCALE,
    "up_scale": _UP + _FP8_SCALE,
    "down": rf"{_DOWN}\.weight|\.lora_(?:A|down)(?:\.default)?",
    "up": rf"{_UP}\.weight|\.lora_(?:B|up)(?:\.default)?",
    "mid": r"\.lora_mid\.weight",
    "embedding_down": rf"\.lora_embedding_A{_ADAPTER}",
    "embedding_up": rf"\.lora_embedding_B{_ADAPTER}",
    **{role: rf"\.{role}{_ADAPTER}" for role in _LYCORIS.split()},
    "up_bias": rf"{_UP}\.bias",
    "bias": r"\.(?:diff_b|b_norm)",
    "diff": r"\.(?:diff|w_norm)",
    "magnitude": rf"\.lora_magnitude_vector{_ADAPTER}(?:\.weight)?",
    "dora_scale": r"\.(?:dora_scale|magnitude)",
    "unknown": r"\.(?:[ab][12]\.weight|(?:lora|oft|ia3|vera)_(?!linear_layer)[^.]+(?:\.[^.]+)?\.(?:weight|bias))",
    "scale": r"\.scale",  # a number to multiply by, or else what Flux's own code calls a norm's weight
    "new_weight": rf"{_SAVED}\.(?:weight|set_weight)",
    "new_bias": rf"{_SAVED}\.bias",
}
_KEY = re.compile("(?P<layer>.+?)(?:" + "|".join(f"(?P<{role}>{end})" for role, end in _ENDINGS.items()) + ")")
_OLD_WRAPPER = re.compile(r"[._]lora(_linear_layer)?$")  # diffusers before peft: to_q_lora.down.weight
_ALPHA_OF_ALL = re.compile(r"(lora_|network_)?alpha")
_KINDS = {
    r"oft_": "OFT or BOFT rotations",
    r"\.[ab][12]\.weight$": "GLoRA factors",
    r"\.(on_input|ia3_l)": "IA3 scales",
    r"^(bundle_emb|emb_params|string_to_param|clip_[lg]$|t5xxl$)": "textual-inversion embeddings",
    r"\.diff_m$": "changes to a modulation table (diff_m)",
}


@dataclass(frozen=True)
class Skipped:
    """Tensors that cannot be applied."""

    kind: str  # in the plural, to follow "It holds"
    keys: tuple[str, ...]


def group(state: Mapping[str, Any], metadata: Mapping[str, Any] | None) -> tuple[list[LayerChange], list[Skipped]]:
    """Each layer's change, and the tensors that cannot be applied, except for those that are all zeros."""
    found: dict[str, dict[str, str]] = defaultdict(dict)
    names: dict[str, str] = {}
    skipped, config = [], dict(metadata or {})
    tensors = {key: _widened(value) for key, value in state.items()}
    for key, tensor in tensors.items():
        if _ALPHA_OF_ALL.fullmatch(key) and tensor.numel() == 1:
            config.setdefault("lora_alpha", tensor.item())
            continue
        name, role = _split(without_compile_prefix(key), tensor)
        flat = flat_name(name)  # An alpha's key may spell the layer otherwise than its factors' do.
        if role != "alpha" or flat not in names:
            names[flat] = name
        if found[flat].setdefault(role, key) != key and tensor.any():
            skipped.append(Skipped("a second adapter for one layer", (key,)))

    changes: list[LayerChange] = []
    alphas: list[str] = []
    for flat, keys in found.items():
        own = {role: tensors[key] for role, key in keys.items()}
        if own.keys() <= {"alpha", "scale"}:
            alphas += keys.values()
            continue
        try:
            if unknown := [key for role, key in keys.items() if role.startswith("?")]:
                raise MalformedError(_kind_of(unknown[0]))
            changes.append(LayerChange(names[flat], keys, read_layer(names[flat], own, config)))
        except MalformedError as error:
            values = {role: tensor for role, tensor in own.items() if role not in ("alpha", "scale")}
            if any(tensor.any() for tensor in values.values()):
                skipped.append(Skipped(str(error), tuple(keys[role] for role in values)))
    # Pruning a file leaves alphas behind. But if some factors have none, these may be theirs under another name.
    if alphas and any("up" in each.tensors and not each.keys.keys() & {"alpha", "scale"} for each in changes):
        skipped.append(Skipped("alphas that name no layer with factors", tuple(alphas)))
    return changes, skipped


def _split(key: str, tensor: Tensor) -> tuple[str, str]:
    """The layer and the role, which starts with "?" if it is not known."""
    match = _KEY.fullmatch(key)
    if match is None or match.lastgroup is None:
        layer, _, ending = key.rpartition(".")
        return layer or key, f"?{ending}"
    role = match.lastgroup
    if role == "unknown":
        role = f"?{match[role]}"
    elif role == "scale" and tensor.numel() > 1:
        role = "new_weight"
    return _OLD_WRAPPER.sub("", match["layer"]), role


def _widened(value: Any) -> Tensor:
    """The value as a tensor, with fp8 widened to bf16, since torch has next to no arithmetic in fp8."""
    tensor = torch.as_tensor(value)
    return tensor.bfloat16() if tensor.is_floating_point() and tensor.element_size() == 1 else tensor


def _kind_of(key: str) -> str:
    known = (kind for pattern, kind in _KINDS.items() if re.search(pattern, key))
    return next(known, f"tensors of an unknown kind ({key.removesuffix('.weight').rpartition('.')[2]})")
