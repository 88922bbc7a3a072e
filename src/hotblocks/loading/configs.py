"""Values in a component's config that its class would take without complaint, and misread or fail on later.

Released configs stray from their classes' annotations in many harmless ways, so only what cannot be meant is refused.
"""

from __future__ import annotations

import inspect
import json
import math
import re
from pathlib import Path
from typing import Any

from hotblocks.errors import HotblocksError
from hotblocks.loading.index import read_json

# Pipelines and the planner compute with these.
_SIZES = re.compile(
    "sample_size|patch_size(_t)?|block_out_channels|scale_factor_(spatial|temporal)|(spatial|temporal)_compression_ratio"
)
_COUNTS_LAYERS = re.compile("(layers|blocks|depths?)(_per_block)?$")
_MOST_LAYERS = 10_000  # Building many more would never end.
_MOST_TIMESTEPS = 10_000_000
_SPELLS_A_SWITCH = ("true", "false", "yes", "no", "on", "off", "0", "1", "none", "null", "")


def check_config(path: Path, component_class: Any) -> None:
    parameters = inspect.signature(component_class.__init__).parameters
    for name, value in read_json(path).items():
        if (wanted := _wanted_instead(name, value, parameters.get(name))) is not None:
            raise HotblocksError(
                f"In {path}, {name[:80]} cannot be {json.dumps(value)[:80]}. Make it {wanted}, or download it again."
            )


def _wanted_instead(name: str, value: Any, parameter: inspect.Parameter | None) -> str | None:
    parts = value if isinstance(value, list) else [value]
    if _COUNTS_LAYERS.search(name) and any(type(part) is int and part > _MOST_LAYERS for part in parts):
        return f"at most {_MOST_LAYERS:,}"
    if parameter is None or value == parameter.default:
        return None
    if any(isinstance(part, float) and math.isnan(part) for part in parts):
        return "a number"
    if _SIZES.fullmatch(name) and value is not None and not (parts and all(_is_size(part) for part in parts)):
        return "a whole number above 0" if not isinstance(value, list) else "whole numbers above 0"
    if name == "num_train_timesteps" and not (_is_size(value) and value <= _MOST_TIMESTEPS):
        return f"a whole number from 1 to {_MOST_TIMESTEPS:,}"
    if name == "steps_offset" and not (value == 0 or _is_size(value)):
        return "a whole number"
    types = set(re.findall(r"\w+", str(parameter.annotation))) - {"class", "typing", "Optional", "Union", "None"}
    if types == {"bool"}:
        # Any text counts as true, "false" too.
        is_misread = isinstance(value, dict) or (isinstance(value, str) and value.lower() in _SPELLS_A_SWITCH)
        return "true or false, with no quotes" if is_misread else None
    is_numeric = types & {"int", "float"} and types <= {"int", "float", "tuple", "list", "Tuple", "List"}
    if is_numeric and not isinstance(parameter.default, str) and any(isinstance(part, str | dict) for part in parts):
        return "a number, with no quotes"
    return None


def _is_size(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value < 2**31 and value == int(value)
