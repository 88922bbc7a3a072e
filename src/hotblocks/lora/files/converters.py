"""Asks diffusers' converters about layers that have the names of a model's original code.

A converter takes only plain factors, and does not say which key became which. So it is given probes, whose values say
which layer and row they stand for. Each knows a few spellings and drops or rejects the rest, so all are tried.
"""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from diffusers.utils import logging
from torch import Tensor

from hotblocks.errors import is_out_of_memory
from hotblocks.lora.files.changes import LayerChange
from hotblocks.lora.files.names import Names, bare_name, flat_name, unnumbered, without_compile_prefix
from hotblocks.lora.files.target import Target

Splits = list[tuple[str, Tensor]]  # the layers that one became, each with the rows that it gets

_RANK = 3
# Converters split q, k, v and an MLP's input at the width of the released models, whatever the model at hand.
_RELEASED_HEIGHT = 7 * 3072
# Some converters know their format by a layer in a block, which a file need not have.
_SIGNS = ("double_blocks.0.img_attn_qkv", "blocks.0.self_attn.q")
_LAST_MODULATION = "final_layer_adaLN_modulation_1"
_OUTPUT = re.compile(r"(.+?)(?:[._]lora(?:_linear_layer)?\.up|\.lora_B|\.lora_up|\.up)?\.weight")


@dataclass(frozen=True)
class _Way:
    """One way to spell a layer's name for a converter."""

    form: str  # "given", "kohya", "comfy", or "model" for the converter of whole models
    dots: tuple[int, ...] | None = None  # which of a kohya name's underscores are dots; None for the usual ones
    at_released_height: bool = False


def translate(changes: Sequence[LayerChange], target: Target, names: Names) -> dict[LayerChange, Splits]:
    """The layers that each change belongs to, where a converter knows. Each has the model's name, if it has one."""
    asker = _Asker(target, names)

    def open_among(some: Sequence[LayerChange]) -> list[LayerChange]:
        return [change for change in some if change not in asker.settled]

    with _quiet():
        # Original code has its shift before its scale. Flux 2's converter swaps them for a model, and not for a LoRA.
        for change in (each for each in changes if flat_name(bare_name(each.name)) == _LAST_MODULATION):
            asker.ask([change], _Way("model", dots=(1,)))
        usual = [_Way("given"), _Way("kohya"), _Way("comfy")]
        for way in usual:  # Some converters need whole blocks.
            asker.ask(open_among(changes), way)
        for way, change in itertools.product(usual, changes):  # Others give up at the first key that they do not know.
            asker.ask(open_among([change]), way)
        alike = defaultdict(list)
        for change in open_among(changes):
            alike[unnumbered(change.name)].append(change)
        for first, *others in (sorted(each, key=lambda c: (len(c.name), c.name)) for each in alike.values()):
            for way in _other_ways(first):
                if asker.ask([first], way):
                    for change in others:
                        asker.ask([change], way)
                    break
    return asker.answers


def split_by_size(layers: Sequence[str], height: int, target: Target) -> Splits | None:
    """Rows for each of the layers in turn, if they add up."""
    sizes = [shape[0] if (shape := target.shapes.get(layer)) else 0 for layer in layers]
    return list(zip(layers, torch.arange(height).split(sizes), strict=True)) if sum(sizes) == height else None


class _Asker:
    """Sends probes through diffusers' converters, and collects the layers and rows that they come back as."""

    def __init__(self, target: Target, names: Names) -> None:
        self._target, self._names = target, names
        self.answers: dict[LayerChange, Splits] = {}
        self.settled: set[LayerChange] = set()  # those whose splits are all in the model
        self._company = cache(self._find_company)

    def ask(self, changes: list[LayerChange], way: _Way) -> bool:
        """Asks about these changes in one spelling. Returns whether any was settled."""
        probes = (_probes(change, way, number) for number, change in enumerate(changes))
        state, before = {key: probe for each in probes for key, probe in each.items()}, len(self.settled)
        company = self._company(way.form) if state else {}
        if company.keys() & state.keys():
            company = {}
        for number, splits in self._convert(company | state, way.form).items() if state else ():
            if 0 <= number < len(changes):
                self._take(changes[number], splits, way)
        return len(self.settled) > before

    def _take(self, change: LayerChange, splits: Splits, way: _Way) -> None:
        height = _RELEASED_HEIGHT if way.at_released_height else change.height
        rows = torch.cat([rows for _, rows in splits])
        if not torch.equal(rows.sort().values, torch.arange(height)):
            return
        found = [(self._names.find(name), rows) for name, rows in splits]
        own = [(name, rows) for name, rows in found if name is not None and len(rows)]
        if len(own) < len(splits):
            if change not in self.answers or is_known_to_converter(change, splits):
                self.answers[change] = splits
            return
        if way.at_released_height:
            in_order = [name for name, rows in sorted(own, key=lambda split: int(split[1][0]))]
            # If they do not add up, it is for a model of another size, which the first layer's shape will show.
            own = split_by_size(in_order, change.height, self._target) or [(in_order[0], torch.arange(change.height))]
        self.answers[change] = own
        self.settled.add(change)

    def _find_company(self, form: str) -> dict[str, Tensor]:
        for name in _SIGNS if form == "comfy" else ():
            state = _probes(LayerChange(name, {}, {"bias": torch.zeros(_RANK)}), _Way(form), -1)
            if any(self._names.find(layer) for layer, _ in self._convert(state, form).get(-1, ())):
                return state
        return {}

    def _convert(self, state: dict[str, Tensor], form: str) -> dict[int, Splits]:
        try:
            result = self._converter(form)(dict(state))
        except Exception as error:  # A converter may reject a spelling with any type of error.
            if is_out_of_memory(error):
                raise
            return {}
        splits = defaultdict(list)
        for key, probe in (result[0] if isinstance(result, tuple) else result).items():
            match = _OUTPUT.fullmatch(key)
            if match and probe.ndim == 2 and len(probe) and probe.shape[1] == _RANK and bool((probe[:, 0] == 1).all()):
                splits[int(probe[0, 1]) - 2].append((match[1], probe[:, 2].long() - 1))
        return splits

    def _converter(self, form: str) -> Callable[[dict[str, Tensor]], Any]:
        if form == "model":
            from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES

            entry = SINGLE_FILE_LOADABLE_CLASSES[self._target.denoiser_class]
            return lambda state: entry["checkpoint_mapping_fn"](checkpoint=state, config=self._target.unet_config)
        extra = {} if self._target.unet_config is None else {"unet_config": self._target.unet_config}
        return partial(self._target.pipeline_class.lora_state_dict, **extra)


def is_known_to_converter(change: LayerChange, splits: Splits) -> bool:
    """Whether a converter renamed the layer. Most pass an unknown name on, with at most its first parts replaced."""
    last = flat_name(change.name).rpartition("_")[2]
    return any(flat_name(name).rpartition("_")[2] != last for name, _ in splits)


def _other_ways(change: LayerChange) -> Iterator[_Way]:
    yield from (_Way("model"), _Way("kohya", at_released_height=True), _Way("comfy", at_released_height=True))
    name = bare_name(change.name)
    if "." not in name:  # kohya's names do not say which underscores were dots.
        unsure = range(_dotted(name, ()).count("_"))
        for dots in itertools.chain([()], *(itertools.combinations(unsure, count) for count in (1, 2))):
            yield from (_Way("comfy", dots), _Way("model", dots))


def _probes(change: LayerChange, way: _Way, number: int) -> dict[str, Tensor]:
    height = _RELEASED_HEIGHT if way.at_released_height else change.height
    # With no zeros, which some converters look for.
    up = torch.stack([torch.ones(height), torch.full([height], number + 2.0), torch.arange(1.0, height + 1)], dim=1)
    down, alpha = torch.full([_RANK, _RANK + 1], 0.5), torch.tensor(float(_RANK))  # Some insist on an alpha.
    if way.form == "given":
        probes = {"down": down, "up": up, "alpha": alpha} if "up" in change.keys else {"new_weight": up}
        return {without_compile_prefix(key): probes[role] for role, key in change.keys.items() if role in probes}
    name = bare_name(change.name)
    if way.form == "kohya":
        name = f"lora_unet_{name.replace('.', '_')}"
        return {f"{name}.lora_down.weight": down, f"{name}.lora_up.weight": up, f"{name}.alpha": alpha}
    name = name if "." in name else _dotted(name, way.dots)
    if way.form == "comfy":
        return {f"diffusion_model.{name}.lora_A.weight": down, f"diffusion_model.{name}.lora_B.weight": up}
    return {f"{name}.weight": up}


def _dotted(name: str, dots: tuple[int, ...] | None) -> str:
    name = re.sub(r"_(?=\d+(_|$))|(?<=\d)_", ".", name)
    if dots is None:
        return name.replace("attn_", "attn.")
    first, *others = name.split("_")
    return first + "".join(("." if index in dots else "_") + word for index, word in enumerate(others))


@contextmanager
def _quiet() -> Iterator[None]:
    verbosity = logging.get_verbosity()
    logging.set_verbosity(logging.ERROR)
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
