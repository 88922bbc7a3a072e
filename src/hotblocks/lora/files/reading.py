"""Reads a LoRA's tensors, and the peft config that goes with them."""

from __future__ import annotations

import json
import os
import warnings
from dataclasses import dataclass
from typing import Any

from safetensors import safe_open

from hotblocks.errors import HotblocksWarning, first_line

_LOCATION = ("subfolder", "revision", "cache_dir", "local_files_only", "proxies", "token")
_PEFT_FILE = "adapter_model."


@dataclass(frozen=True)
class Contents:
    """A LoRA file's tensors and its peft config."""

    state: dict[str, Any]
    config: dict[str, Any] | None
    config_is_diffusers: bool  # so that its own loader would find it too


def read(source: Any, kwargs: dict[str, Any]) -> Contents:
    """Reads a LoRA unconverted. The public `lora_state_dict` converts as it reads, and loses keys and alphas."""
    from diffusers.loaders.lora_base import _best_guess_weight_name, _fetch_state_dict
    from diffusers.utils import _get_model_file

    if isinstance(source, dict):
        return Contents(source, None, config_is_diffusers=False)
    where = {name: kwargs.get(name) for name in _LOCATION}
    use_safetensors, name = kwargs.get("use_safetensors"), kwargs.get("weight_name")
    if os.path.isfile(source):
        name = os.path.basename(source) if os.fspath(source).endswith(".safetensors") else name
    elif name is None and use_safetensors is not False:
        name = _best_guess_weight_name(source, ".safetensors", where["local_files_only"])
    is_safetensors = name is not None and name.endswith(".safetensors")
    state, config = _fetch_state_dict(
        source,
        name,
        **where,
        force_download=kwargs.get("force_download", False),
        use_safetensors=use_safetensors is not False,
        allow_pickle=use_safetensors is None and not is_safetensors,  # or a damaged file would be unpickled
        user_agent={"file_type": "attn_procs_weights", "framework": "pytorch"},
    )
    if config or name is None or not is_safetensors:
        return Contents(state, config, config_is_diffusers=True)
    path = _get_model_file(source, weights_name=name, **where)
    config = _alpha_in_header(path)
    if os.path.basename(path).startswith(_PEFT_FILE):  # peft's `save_pretrained` puts the config beside it.
        beside = os.path.join(os.path.dirname(path), "adapter_config.json")
        if not os.path.exists(source):
            try:
                config_name = name.replace(os.path.basename(path), os.path.basename(beside))
                beside = _get_model_file(source, weights_name=config_name, **where)
            except OSError as error:
                message = f"{source} gives no adapter_config.json ({first_line(error)}), so an alpha there is lost."
                warnings.warn(message, HotblocksWarning, stacklevel=1)
        if os.path.isfile(beside):
            with open(beside, encoding="utf-8") as file:
                config = json.load(file)
    return Contents(state, config, config_is_diffusers=False)


def _alpha_in_header(path: str) -> dict[str, Any] | None:
    """The alpha in a file's header. Not kohya's `ss_network_alpha`, which converters multiply in and leave there."""
    with safe_open(path, "pt") as file:
        header = file.metadata() or {}
    for name in ("lora_alpha", "network_alpha", "alpha"):
        try:
            return {"lora_alpha": float(header[name])}
        except (KeyError, ValueError):
            continue
    return None
