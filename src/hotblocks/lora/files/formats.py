"""The arithmetic of each kind of LoRA: from one layer's tensors as saved, to those of a `LayerChange`."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from hotblocks.lora.files.changes import LayerChange
from hotblocks.lora.files.names import without_compile_prefix


class MalformedError(Exception):
    """Tensors that make no change to a layer. The message says what they are, in the plural."""


def read_layer(name: str, saved: Mapping[str, Tensor], config: Mapping[str, Any]) -> dict[str, Tensor]:
    """One layer's tensors, from those `saved` under the roles in `keys` and from the file's peft `config`."""
    rest = dict(saved)
    numbers = {role: _number(rest.pop(role)) for role in ("alpha", "scale") if role in rest}
    if not all(tensor.is_floating_point() for tensor in rest.values()):
        raise MalformedError("tensors that are quantised to integers")
    if not all(tensor.numel() for tensor in rest.values()):
        raise MalformedError("empty tensors")
    kind = "LoHa" if "hada" in "".join(rest) else "LoKr" if "lokr" in "".join(rest) else "LoRA"
    try:
        tensors, rank = {"LoHa": _loha, "LoKr": _lokr, "LoRA": _lora}[kind](rest)
    except KeyError:
        raise MalformedError(f"{kind} factors that lack a partner") from None
    except (RuntimeError, IndexError) as error:
        sizes = ", ".join("x".join(map(str, tensor.shape)) for tensor in saved.values() if tensor.ndim > 1)
        raise MalformedError(f"{kind} factors whose shapes do not fit each other ({sizes})") from error
    if tensors:
        scale = numbers["alpha"] / rank if rank and "alpha" in numbers else _scale_in(config, name, rank)
        scale, scaled = numbers.get("scale", scale), "left" if kind == "LoKr" else "up"
        if scale != 1:
            tensors[scaled] = tensors[scaled].float() * scale
        if "up_bias" in rest:  # peft scales its bias with the factors. ComfyUI adds a diff_b as it is.
            rest["bias"] = rest.pop("up_bias").float() * scale + rest.get("bias", 0)
    for role in ("diff", "new_weight"):
        if role in rest and rest[role].ndim:
            tensors[role] = rest[role].reshape(len(rest[role]), -1)
            del rest[role]
    tensors |= {role: rest.pop(role).flatten() for role in ("bias", "new_bias", "magnitude") if role in rest}
    if "dora_scale" in rest:
        lengths = rest.pop("dora_scale")
        tensors["dora_scale"] = lengths.reshape((1, -1) if lengths.ndim > 1 and len(lengths) == 1 else (-1, 1))
    if rest or (tensors.keys() & {"magnitude", "dora_scale"} and not tensors.keys() & {"up", "left", "diff"}):
        raise MalformedError(f"tensors that lack the factors they belong to ({', '.join(rest) or 'DoRA lengths'})")
    return tensors


def with_components_alpha(change: LayerChange, layer: str, config: Mapping[str, Any]) -> LayerChange:
    """Applies the alpha in diffusers' header, which goes by the model's names and so waits for the layer's."""
    prefix, tensors = f"{layer.partition('.')[0]}.", dict(change.tensors)
    has_alpha = change.name.startswith(prefix) or "lora_alpha" in config or change.keys.keys() & {"alpha", "scale"}
    if has_alpha or f"{prefix}lora_alpha" not in config or "up" not in change.keys:
        return change
    scale = _scale_in(config, layer, len(tensors["down"]))
    for role in ("up", "bias") if "up_bias" in change.keys else ("up",):
        tensors[role] = tensors[role].float() * scale
    return replace(change, tensors=tensors)


def _lora(rest: dict[str, Tensor]) -> tuple[dict[str, Tensor], int | None]:
    if "embedding_down" in rest or "embedding_up" in rest:  # An embedding's weight is a linear layer's, transposed.
        tensors = _pair(rest.pop("embedding_up").T, rest.pop("embedding_down").T)
    elif "down" in rest or "up" in rest:
        for role in ("down", "up"):
            if f"{role}_scale" in rest:
                factor, scale = rest[role].float(), rest.pop(f"{role}_scale").float()
                rest[role] = factor * (scale if scale.ndim > 1 else scale.reshape(-1, *[1] * (factor.ndim - 1)))
        tensors = _pair(rest.pop("down"), rest.pop("up"), rest.pop("mid", None))
    else:
        return {}, None
    return tensors, len(tensors["down"])


def _loha(rest: dict[str, Tensor]) -> tuple[dict[str, Tensor], int | None]:
    first, second = (_lycoris_pair(rest, f"hada_w{n}", f"hada_t{n}") for n in "12")
    if (len(first["up"]), first["down"].shape[1]) != (len(second["up"]), second["down"].shape[1]):
        raise RuntimeError("The two products differ in size.")
    return first | {f"{role}2": tensor for role, tensor in second.items()}, len(first["down"])


def _lokr(rest: dict[str, Tensor]) -> tuple[dict[str, Tensor], int | None]:
    """A LoKr's two factors and its rank. Where both are saved whole there is no rank, and alpha does not count."""
    tensors, rank = {}, None
    for n, side in (("1", "left"), ("2", "right")):
        if f"lokr_w{n}" in rest:
            tensors[side] = rest.pop(f"lokr_w{n}").flatten(1)
        else:
            pair = _lycoris_pair(rest, f"lokr_w{n}", f"lokr_t{n}")
            tensors[side], rank = pair["up"].float() @ pair["down"].float(), len(pair["down"])
    return tensors, rank


def _lycoris_pair(rest: dict[str, Tensor], name: str, core_name: str) -> dict[str, Tensor]:
    up, down, core = rest.pop(f"{name}_a"), rest.pop(f"{name}_b"), rest.pop(core_name, None)
    return _pair(down, up if core is None else up.T, core)  # With a core, both are saved with the rank first.


def _pair(down: Tensor, up: Tensor, core: Tensor | None = None) -> dict[str, Tensor]:
    """The factors as two matrices. A Tucker core holds the convolution's kernel, and goes into `down`."""
    down, up = down.flatten(1), up.flatten(1)
    if core is not None:
        down = torch.einsum("ij...,jk->ik...", core.float(), down.float()).flatten(1)
    if up.shape[1] != len(down):
        raise RuntimeError("The factors differ in rank.")
    return {"down": down, "up": up}


def _number(tensor: Tensor) -> float:
    if tensor.numel() != 1 or not math.isfinite(tensor.item()):
        raise MalformedError("factors whose alpha is not one finite number")
    return float(tensor.item())


def _scale_in(config: Mapping[str, Any], layer: str, rank: int | None) -> float:
    """A layer's scale by a peft config. diffusers saves one for each component, with that one's name in front."""
    component, _, inner = layer.partition(".")
    for prefix, name in ((f"{component}.", inner), ("", layer)):
        if f"{prefix}lora_alpha" in config and rank:
            alpha = _for_layer(config.get(f"{prefix}alpha_pattern"), name, config[f"{prefix}lora_alpha"])
            return alpha / (math.sqrt(rank) if config.get(f"{prefix}use_rslora") else rank)
        if f"{prefix}alpha" in config and f"{prefix}r" in config:  # peft's LoHa and LoKr
            alpha = _for_layer(config.get(f"{prefix}alpha_pattern"), name, config[f"{prefix}alpha"])
            return alpha / _for_layer(config.get(f"{prefix}rank_pattern"), name, config[f"{prefix}r"])
    return 1.0


def _for_layer(patterns: Mapping[str, float] | None, name: str, default: float) -> float:
    name = name.removeprefix("base_model.model.")
    own = (v for key, v in (patterns or {}).items() if re.fullmatch(rf"(.*\.)?({without_compile_prefix(key)})", name))
    return float(next(own, default))
