"""Groups a LoRA's tensors by layer, however its keys are spelled."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

_ADAPTER = r"(?:\.(?!weight$)[^.]+)?"  # peft's own state dicts hold the adapter's name, usually "default"
_ENDINGS = {
    "down": rf"\.(?:lora_A{_ADAPTER}|lora_down|down)\.weight",
    "up": rf"\.(?:lora_B{_ADAPTER}|lora_up|up)\.weight",
    "bias": rf"\.(?:lora_B{_ADAPTER}\.bias|diff_b)",
    "magnitude": rf"\.lora_magnitude_vector{_ADAPTER}(?:\.weight)?",
    "alpha": r"(?:\.down\.weight)?\.alpha",
}
_KEY = re.compile("(?P<layer>.+?)(?:" + "|".join(f"(?P<{role}>{end})" for role, end in _ENDINGS.items()) + ")")
_COMPILED = re.compile(r"(?<![^._])_orig_mod[._]")  # kohya's names have it with underscores
_OLD_WRAPPER = re.compile(r"[._]lora(_linear_layer)?$")  # diffusers before peft: to_q_lora.down.weight


@dataclass
class Factors:
    """One layer's share of a LoRA. Its change to the weight is `up @ down`: alpha is already in `up`."""

    name: str
    keys: dict[str, str]  # by role, as the file has them
    tensors: dict[str, torch.Tensor]  # by role

    @property
    def rank(self) -> int:
        return self.tensors["down"].shape[0]


def group(state: Mapping[str, Any], metadata: Mapping[str, Any] | None = None) -> tuple[list[Factors], list[str]]:
    """The layers that have both factors, and the keys that belong to none of them."""
    found: dict[str, dict[str, str]] = defaultdict(dict)
    stray = []
    for key in state:
        match = _KEY.fullmatch(without_compile_prefix(key))
        if match is None or match.lastgroup is None:
            stray.append(key)
        elif found[_OLD_WRAPPER.sub("", match["layer"])].setdefault(match.lastgroup, key) != key:
            stray.append(key)  # a second adapter in the same file
    layers = []
    for name, keys in found.items():
        tensors = {role: torch.as_tensor(state[key]) for role, key in keys.items()}
        if not all(role in tensors and tensors[role].ndim > 1 and tensors[role].numel() for role in ("down", "up")):
            stray.extend(keys.values())
            continue
        layer, alpha = Factors(name, keys, tensors), tensors.pop("alpha", None)
        scale = _scale_in(metadata or {}, layer) if alpha is None else alpha.item() / layer.rank
        if scale != 1:
            tensors["up"] = tensors["up"].float() * scale
            if "bias" in keys and not keys["bias"].endswith(".diff_b"):  # ComfyUI adds its own as it is
                tensors["bias"] = tensors["bias"].float() * scale
        layers.append(layer)
    return layers, stray


def without_compile_prefix(key: str) -> str:
    return _COMPILED.sub("", key)


def _scale_in(metadata: Mapping[str, Any], layer: Factors) -> float:
    """diffusers saves each component's peft config in the file's header, with the component's name in front."""
    component, _, name = layer.name.partition(".")
    prefix = f"{component}." if f"{component}.lora_alpha" in metadata else ""
    if f"{prefix}lora_alpha" not in metadata:
        return 1.0
    name = name if prefix else layer.name
    patterns = metadata.get(f"{prefix}alpha_pattern") or {}
    own = (alpha for key, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({without_compile_prefix(key)})", name))
    alpha = next(own, metadata[f"{prefix}lora_alpha"])
    return float(alpha / (math.sqrt(layer.rank) if metadata.get(f"{prefix}use_rslora") else layer.rank))
