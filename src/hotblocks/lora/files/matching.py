"""Fits a LoRA to a model's layers, from their names and shapes alone."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from hotblocks.errors import HotblocksError
from hotblocks.lora.files.changes import LayerChange, Shape
from hotblocks.lora.files.converters import Splits, is_known_to_converter, split_by_size, translate
from hotblocks.lora.files.formats import with_components_alpha
from hotblocks.lora.files.keys import Skipped, group
from hotblocks.lora.files.names import Names, flat_name, renamed_norm, text_encoder_of, unnumbered
from hotblocks.lora.files.target import FUSED, Target

# Inputs that only some variants of a model take, where the others have no trace of the layer.
_OPTIONAL = re.compile(r"(?<![^_])(guidance_(in|embed|embedder)|img_emb|[kv]_img|vace|text_projection)(?![^_])")


@dataclass
class Match:
    """The changes that fit the model, and a warning about those that were left out."""

    placed: dict[str, LayerChange] = field(default_factory=dict)  # by the model's name for the layer
    warning: str | None = None


@dataclass
class _Sorting:
    """A LoRA's changes, sorted by whether they fit the model, and if not, why."""

    placed: dict[str, LayerChange] = field(default_factory=dict)
    lacking: list[LayerChange] = field(default_factory=list)  # for layers that this variant of the model does without
    unknown: list[LayerChange] = field(default_factory=list)
    misfits: dict[str, LayerChange] = field(default_factory=dict)
    skipped: list[Skipped] = field(default_factory=list)


def match(
    state: Mapping[str, Any], config: Mapping[str, Any] | None, target: Target, label: str, way_round: str | None
) -> Match:
    """Fits a LoRA to `target`, or raises. `way_round` says how to ask for it in part, and is None if the user has."""
    if not state:
        raise HotblocksError(f"{label} matches no layer of {target.name}. It is empty, so check where it came from.")
    changes, skipped = group(state, config)
    if all("new_weight" in each.tensors or "new_bias" in each.tensors for each in changes) and any(
        each.matrix and each.matrix[1] > 1 for each in changes
    ):
        raise HotblocksError(f"{label} holds a model's whole weights, such as {changes[0].key}. Load it as a model.")
    loadable = sorted(target.pipeline_class._lora_loadable_modules, key=lambda name: name.startswith("text_encoder"))
    components = dict.fromkeys(name.partition(".")[0] for name in target.shapes)
    others = [component for component in components if "text_encoder" in component and component not in loadable]
    known = [name for component in loadable + others for name in target.shapes if name.startswith(f"{component}.")]
    found = _sort(changes, target, Names(known, others))
    found.skipped[:0] = skipped

    strangers = [*found.unknown, *found.lacking]
    if found.misfits and (way_round or not found.placed):
        raise HotblocksError(_misfit(found, target, label, way_round))
    if not found.placed and found.skipped:
        raise HotblocksError(
            f"{label} holds {_listed(found.skipped)}, which hotblocks cannot apply, and nothing that it can."
        )
    if not found.placed and strangers:
        example = next((name for name in known if "attn" in name), known[0] if known else "none")
        cause = "Either it is for another model, or its trainer names layers in a way that hotblocks does not know"
        raise HotblocksError(
            f"{label} matches no layer of {target.name}. It has keys such as {strangers[0].key}, and the model has "
            f"layers such as {example}. {cause if found.unknown else 'It is for another model, or another variant'}."
        )
    if found.unknown and target.absent is not None:  # Headers do not tell which layers a variant does without.
        found.skipped.append(_skip("changes to layers whose names hotblocks cannot find in the model", found.unknown))
    if found.skipped and way_round:
        raise HotblocksError(
            f"{label} holds {_listed(found.skipped)}, which hotblocks cannot apply. To apply the rest, {way_round}."
        )
    if found.misfits:
        found.skipped.append(_skip("changes of the wrong shape", list(found.misfits.values())))
    if found.lacking:
        found.skipped.append(_skip("changes to layers that the model does not have or use", found.lacking))
    count = len({key for each in found.skipped for key in each.keys})
    warning = f"{label} matches {target.name} only in part: {count} of its {len(state)} tensors are left out. "
    placed = {name: with_components_alpha(change, name, config or {}) for name, change in found.placed.items()}
    return Match(placed, f"{warning}They are {_listed(found.skipped)}." if found.skipped else None)


def _widens_its_input(name: str, target: Target) -> bool:
    """Whether Flux's loader pads this layer or its factor, so that a LoRA serves Fill and Control models too."""
    return name.endswith(".x_embedder") and hasattr(target.pipeline_class, "_maybe_expand_lora_state_dict")


def _sort(changes: Sequence[LayerChange], target: Target, names: Names) -> _Sorting:
    # Plain factors that are zero are kept, since training or a hot swap may fill them.
    changes = [each for each in changes if not each.is_zero or each.tensors.keys() >= {"up", "down"}]
    changes = [each if names.find(each.name) else replace(each, name=renamed_norm(each.name)) for each in changes]
    direct = {each: splits for each in changes if (splits := _by_name(each, target, names))}
    foreign = [each for each in changes if each not in direct]
    converted = translate([each for each in foreign if not text_encoder_of(each.name)], target, names)
    found, homeless = _Sorting(), []
    for change in (*direct, *foreign):
        splits = direct.get(change) or converted.get(change, [])
        if not splits or not all(name in target.shapes for name, _ in splits):
            homeless.append(change)
            continue
        for name, rows in splits:
            _place(name, change, rows, target, found, gives_way=change not in direct)
    alike = {unnumbered(change.name) for change in found.placed.values()}
    absent = Names([*target.shapes, *(target.absent or ())], list(target.absent or ()))
    for change in homeless:
        if not change.is_zero:
            splits = converted.get(change, [])
            spellings = [change.name, *(name for name, _ in splits)]
            is_lacking = unnumbered(change.name) in alike or is_known_to_converter(change, splits)
            is_lacking = is_lacking or any(_is_lacking(name, target, names, absent) for name in spellings)
            (found.lacking if is_lacking else found.unknown).append(change)
    return found


def _by_name(change: LayerChange, target: Target, names: Names) -> Splits | None:
    if name := names.find(change.name):
        return [(name, torch.arange(change.height))]
    for fused, parts in FUSED.items():
        if change.name.endswith(fused):
            layers = [names.find(change.name.removesuffix(fused) + part) for part in parts]
            if all(layers):
                own = list(filter(None, layers))
                return split_by_size(own, change.height, target) or [(own[0], torch.arange(change.height))]
    return None


def _place(name: str, whole: LayerChange, rows: torch.Tensor, target: Target, found: _Sorting, gives_way: bool) -> None:
    lengths = {len(tensor) for role, tensor in whole.tensors.items() if role in ("bias", "new_bias", "magnitude")}
    change = whole.only_rows(rows) if lengths <= {whole.height} else whole
    earlier = found.placed.get(name)
    if why := _why_not(name, change, target):
        found.skipped += [] if change.is_zero else [_skip(why, [change])]
    elif not _fits(name, change, target):
        found.misfits |= {} if change.is_zero else {name: change}
    elif earlier is None or earlier.is_zero:
        found.placed[name] = change
    elif not earlier.tensors.keys() & change.tensors.keys():
        keys, tensors = {**earlier.keys, **change.keys}, {**earlier.tensors, **change.tensors}
        found.placed[name] = LayerChange(earlier.name, keys, tensors, earlier.rows or change.rows)
    elif gives_way:  # Some files have each layer under both its names, so that any program finds one.
        found.lacking.append(change)
    elif not change.is_zero:
        found.skipped.append(_skip("a second adapter for one layer", [change]))


def _why_not(name: str, change: LayerChange, target: Target) -> str | None:
    if name in target.closed:
        return f"changes to {target.closed[name]}"
    is_norm = len(target.shapes[name] or ()) == 1
    takes_bias = name in target.biased or not (is_norm or name in target.not_for_peft)
    if not takes_bias and any(change.tensors[role].any() for role in ("bias", "new_bias") if role in change.tensors):
        return "biases for norms or embeddings that have none"
    return None


def _is_lacking(name: str, target: Target, names: Names, absent: Names) -> bool:
    if names.is_in_another_block(name) or _OPTIONAL.search(flat_name(name)):
        return True
    if text_encoder_of(name) and any("text_encoder" in each and "." not in each for each in target.absent or ()):
        return True
    words = flat_name(name).split("_")
    parents = (absent.find("_".join(words[:count])) for count in range(1, len(words) + 1))
    return any(parent in (target.absent or ()) for parent in parents if parent)


def _fits(name: str, change: LayerChange, target: Target) -> bool:
    shape, tensors = target.shapes[name], change.tensors
    rows, columns = (shape[0], math.prod(shape[1:])) if shape else change.matrix or (change.height, 1)
    if _widens_its_input(name, target) and change.matrix and tensors.keys() <= {"down", "up", "bias"}:
        columns = change.matrix[1]
    by_column = (1, shape[1] if shape and len(shape) > 1 else columns)
    allowed: dict[str, list[Shape]] = {role: [(rows,)] for role in ("bias", "new_bias", "magnitude")}
    allowed |= {"diff": [(rows, columns)], "new_weight": [(rows, columns)], "dora_scale": [(rows, 1), by_column]}
    has_shapes = all(tuple(tensor.shape) in allowed[role] for role, tensor in tensors.items() if role in allowed)
    return has_shapes and change.matrix in (None, (rows, columns))


def _misfit(found: _Sorting, target: Target, label: str, way_round: str | None) -> str:
    name, change = next(iter(found.misfits.items()))
    verdict = f"does not fit {len(found.misfits)} layers" if found.placed else "matches no layer"
    sizes = ", ".join(f"{role} is {_size(tensor.shape)}" for role, tensor in change.tensors.items())
    advice = "It is for a model of another size. Use one that was trained for this model"
    return (
        f"{label} {verdict} of {target.name} in shape: in {change.key}, {sizes}, but {name} is "
        f"{_size(target.shapes[name])}. {advice}{f', or to apply the rest, {way_round}' if found.placed else ''}."
    )


def _skip(kind: str, changes: Sequence[LayerChange]) -> Skipped:
    keys = [key for change in changes for key in (change.key, *change.keys.values())]
    return Skipped(kind, tuple(dict.fromkeys(keys)))


def _listed(skipped: Sequence[Skipped]) -> str:
    examples: dict[str, str] = {}
    for each in skipped:
        examples.setdefault(each.kind, each.keys[0])
    return "; and ".join(f"{kind}, such as {key}" for kind, key in list(examples.items())[:4])


def _size(shape: Shape | None) -> str:
    return "quantised" if shape is None else "x".join(map(str, shape))
