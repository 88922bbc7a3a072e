"""Asks diffusers' converters about layers that have the names of a model's original code.

Each converter knows a few spellings, and drops or rejects the rest, so it is offered each spelling in turn.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from diffusers.utils import logging

from hotblocks.errors import is_out_of_memory
from hotblocks.lora_files.keys import Factors, group, without_compile_prefix
from hotblocks.lora_files.names import Names, comfy_name, kohya_name

Convert = Callable[[dict[str, torch.Tensor]], Any]
Spelling = Callable[[Factors], dict[str, torch.Tensor]]


def translate(layers: list[Factors], convert: Convert, names: Names) -> tuple[dict[str, Factors], list[Factors]]:
    """The converted layers by the model's names, and those of `layers` that found no place."""
    placed: dict[str, Factors] = {}
    with _quiet():
        # Some converters need whole blocks. Others give up at the first key that they do not know.
        for together in (True, False):
            for spell in (_as_given, _as_kohya, _as_comfy):
                batches, layers = [layers] if together else [[layer] for layer in layers], []
                for batch in filter(None, batches):
                    found = _attempt(batch, spell, convert, names)
                    placed |= found
                    used = {_fingerprint(layer) for layer in found.values()}
                    layers += [layer for layer in batch if _fingerprint(layer) not in used]
    return placed, layers


def _attempt(layers: list[Factors], spell: Spelling, convert: Convert, names: Names) -> dict[str, Factors]:
    try:
        result = convert({key: tensor for layer in layers for key, tensor in spell(layer).items()})
    except Exception as error:  # A converter may reject a spelling with any type of error.
        if is_out_of_memory(error):
            raise
        return {}
    converted, _ = group(result[0] if isinstance(result, tuple) else result)
    return {name: layer for layer in converted if (name := names.find(layer.name))}


def _fingerprint(layer: Factors) -> tuple[float, ...]:
    """Converters do not say which key became which. They split and reorder `up`, but `down` starts as it did."""
    return tuple(layer.tensors["down"][0].flatten()[:32].tolist())


def _as_given(layer: Factors) -> dict[str, torch.Tensor]:
    tensors = {**layer.tensors, "alpha": _neutral_alpha(layer)}
    return {without_compile_prefix(key): tensors[role] for role, key in layer.keys.items()}


def _as_kohya(layer: Factors) -> dict[str, torch.Tensor]:
    name = kohya_name(layer.name)
    tensors = _spelled(layer, name, down="lora_down.weight", up="lora_up.weight")
    return {**tensors, f"{name}.alpha": _neutral_alpha(layer)}


def _as_comfy(layer: Factors) -> dict[str, torch.Tensor]:
    return _spelled(layer, comfy_name(layer.name), down="lora_A.weight", up="lora_B.weight")


def _spelled(layer: Factors, name: str, **endings: str) -> dict[str, torch.Tensor]:
    endings |= {"bias": "diff_b", "magnitude": "lora_magnitude_vector"}
    return {f"{name}.{endings[role]}": tensor for role, tensor in layer.tensors.items()}


def _neutral_alpha(layer: Factors) -> torch.Tensor:
    """Some converters insist on an alpha, and some lose it."""
    return torch.tensor(float(layer.rank))


@contextmanager
def _quiet() -> Iterator[None]:
    verbosity = logging.get_verbosity()
    logging.set_verbosity(logging.ERROR)
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
