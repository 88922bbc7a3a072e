"""cache-dit's flags for its step cache and for quantising, as our `step_cache` and `quantize`."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import Any

from hotblocks.cli.compat import hidden
from hotblocks.errors import HotblocksError
from hotblocks.generation.request import flag
from hotblocks.options import QUANTIZE
from hotblocks.step_cache_settings import MOST_ORDER, StepCacheSettings

_NO_LIMIT = 1_000_000
_CACHE_FLAGS = {
    "Fn": hidden(int, "--Fn", "--Fn-compute-blocks", min=1, max=_NO_LIMIT),
    "Bn": hidden(int, "--Bn", "--Bn-compute-blocks", min=0, max=_NO_LIMIT),
    "rdt": hidden(float, "--rdt", "--residual-diff-threshold", min=0),
    "max_warmup_steps": hidden(int, "--max-warmup-steps", "--ws", min=0, max=_NO_LIMIT),
    "max_cached_steps": hidden(int, "--max-cached-steps", "--mc", min=-1, max=_NO_LIMIT),
    "mcc": hidden(int, "--mcc", "--max-continuous-cached-steps", min=-1, max=_NO_LIMIT),
    "taylorseer": hidden(bool, "--taylorseer"),
    "taylorseer_order": hidden(int, "--taylorseer-order", "-order", min=0, max=MOST_ORDER),
}
_DEFAULTS = {"Fn": 1, "Bn": 0, "rdt": 0.12, "max_warmup_steps": 8, "max_cached_steps": -1, "mcc": 3}
_FORMAT_OF_TYPE = {
    "float8_per_row": "fp8",
    "float8_weight_only": "fp8",
    "int8_per_row": "int8",
    "int8_weight_only": "int8",
    "int4_weight_only": "int4",
}
_FORMAT_OF_FLAG = {"float8": "fp8", "int8": "int8", "int4_weight_only": "int4"}

FLAGS: dict[str, Any] = {
    "cache": hidden(bool, "--cache"),
    **_CACHE_FLAGS,
    "q": hidden(bool, "--q"),
    "quantize_type": hidden(str, "--quantize-type", "--q-type"),
    "float8": hidden(bool, "--float8", "--float8-per-row", "--float8-weight-only", "--float8-wo"),
    "int8": hidden(bool, "--int8", "--int8-per-row", "--int8-weight-only", "--int8-wo"),
    "int4_weight_only": hidden(bool, "--int4-weight-only", "--int4-wo"),
}


def with_cache_flags(options: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """Our options, with the step cache that --cache stands for. cache-dit's defaults are not ours, so all are set."""
    tuning = [flag(name) for name in _CACHE_FLAGS if name in given]
    if "step_cache" in options and ("cache" in given or tuning):
        theirs = "--cache" if "cache" in given else tuning[0]
        raise HotblocksError(f"--step-cache and {theirs} both set the step cache. Leave one out.")
    if "cache" not in given:
        if tuning:
            raise HotblocksError(f"{tuning[0]} needs --cache. Add it, or use --step-cache in place of both.")
        return options
    if "taylorseer_order" in given and "taylorseer" not in given:
        raise HotblocksError("--taylorseer-order needs --taylorseer. Add it, or leave both out.")
    values: dict[str, Any] = _DEFAULTS | given
    if not math.isfinite(values["rdt"]):
        raise HotblocksError(f"--rdt cannot be {values['rdt']}. Use a number such as 0.12.")
    settings = StepCacheSettings(
        values["rdt"],
        first_blocks=values["Fn"],
        last_blocks=values["Bn"],
        warmup_steps=values["max_warmup_steps"],
        max_skipped=None if values["max_cached_steps"] < 0 else values["max_cached_steps"],
        max_in_a_row=_NO_LIMIT if values["mcc"] < 0 else values["mcc"],
        order=given.get("taylorseer_order", 1) if "taylorseer" in given else 0,
    )
    return {**options, "step_cache": str(settings)}


def with_quantize_flags(options: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    asked = {flag(name): kind for name, kind in _FORMAT_OF_FLAG.items() if name in given}
    if (name := given.get("quantize_type")) is not None:
        if name not in _FORMAT_OF_TYPE:
            raise HotblocksError(
                f"cache-dit's --quantize-type {name[:40]} is not supported: use --quantize {', '.join(QUANTIZE)}."
            )
        asked["--quantize-type"] = _FORMAT_OF_TYPE[name]
    if "quantize" in options:
        asked["--quantize"] = options["quantize"]
    flag_of = {kind: spelling for spelling, kind in asked.items()}
    if len(flag_of) > 1:
        first, second, *_ = flag_of.values()
        raise HotblocksError(f"{first} contradicts {second}. Leave one out.")
    if not flag_of and "q" not in given:
        return options
    return {**options, "quantize": next(iter(flag_of), "fp8")}


def respell_bare_quantize(words: list[str], with_value: Collection[str]) -> list[str]:
    """--quantize with no value becomes --q, cache-dit's other spelling. The parser has no optional values."""
    places, has_model, is_value = [], False, False
    for place, word in enumerate(words):
        if is_value:
            is_value = False
        elif word == "--quantize":
            places.append(place)
            is_value = not "".join(words[place + 1 : place + 2]).startswith("-")
        elif word.startswith("-"):
            is_value = word in with_value
        else:
            has_model = True
    respelt = list(words)
    for place in places:
        after = words[place + 1] if place + 1 < len(words) else "-"
        if after.startswith("-") or (not has_model and after not in QUANTIZE):  # as in `generate --quantize flux`
            respelt[place] = "--q"
    return respelt
