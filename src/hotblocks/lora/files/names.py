"""Finds the model's layer that a LoRA's name means, where the two differ only in spelling."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence

# Patterns apply to names with underscores for dots, as kohya writes them: the other way round is ambiguous.
_DENOISER = re.compile(r"(lora_unet|lora_transformer|lycoris|(model_)?diffusion_model|unet|transformer)_")
_TEXT_ENCODERS = {
    "text_encoder_4": re.compile(r"(lora_te4|text_encoder_4)_"),
    "text_encoder_3": re.compile(r"(lora_te3|text_encoder_3)_"),
    "text_encoder_2": re.compile(r"(lora_te2|text_encoder_2|text_encoders_clip_g_transformer)_"),
    "text_encoder": re.compile(r"(lora_te1?|text_encoder|text_encoders_clip_l_transformer)_"),
}
# Trainers do not number text encoders as pipelines do: Flux's T5 is lora_te2 to one, and lora_te3 to another.
_ANY_TEXT_ENCODER = re.compile(r"(text_encoders_(.+?_)?transformer|(lora_)?te\d?|text_encoder(_\d)?)_")
# A language model's layers are nested differently by each class and version of transformers.
_NESTING = re.compile(r"^(text_encoder(?:_\d)?_)(?:(?:language_)?model_)+")
_RESPELLINGS = (
    (re.compile(r"(?<![^_])(base_model_model|text_model|processor)_"), ""),  # transformers 5 dropped text_model
    (_NESTING, r"\1"),
    (re.compile(r"self_attn_to_(q|k|v|out)$"), r"self_attn_\1_proj"),
    (re.compile(r"to_out$"), "to_out_0"),
    (re.compile(r"(up_blocks_\d+)_attentions_\d+_conv$"), r"\1_upsamplers_0_conv"),  # a converter's slip
)
_COMPILED = re.compile(r"(?<![^._])_orig_mod[._]")  # kohya's names have it with underscores
_PREFIX = re.compile(
    r"^(base_model\.model\.|lora_unet_|lora_transformer_|lycoris_|(model\.)?diffusion_model\.|unet\.|transformer\.)+"
)
# Norms of the original code. diffusers' converters know them only as part of a whole model.
_ORIGINAL_NAMES = {
    r"^double_blocks_(\d+)_img_attn_norm_(q|k)(uery|ey)_norm$": r"transformer_blocks_\1_attn_norm_\2",
    r"^double_blocks_(\d+)_txt_attn_norm_(q|k)(uery|ey)_norm$": r"transformer_blocks_\1_attn_norm_added_\2",
    r"^single_blocks_(\d+)_norm_(q|k)(uery|ey)_norm$": r"single_transformer_blocks_\1_attn_norm_\2",
    r"_in_layers_0$": "_norm1",
    r"_out_layers_0$": "_norm2",
    r"^out_0$": "conv_norm_out",
}


class Names:
    """An index of a model's layers, by each spelling that LoRA files use for them."""

    def __init__(self, layers: Iterable[str], text_encoders: Sequence[str] = ()) -> None:
        """Each of `layers` starts with its component's name, and the denoiser's come first.

        Among `text_encoders`, a layer that only one has is found whatever the file calls that encoder.
        """
        self._text_encoders = text_encoders
        self._layers = {flat_name(name): name for name in layers}
        self._unnumbered = {unnumbered(name): name for name in self._layers.values()}
        self._denoiser = next(iter(self._layers.values()), "").partition(".")[0]

    def find(self, name: str) -> str | None:
        return self._find(name, self._layers, flat_name)

    def is_in_another_block(self, name: str) -> bool:
        """Whether the model has such a layer, under any number."""
        return self._find(name, self._unnumbered, unnumbered) is not None

    def _find(self, name: str, layers: Mapping[str, str], spell: Callable[[str], str]) -> str | None:
        flat = flat_name(name)
        # "transformer_blocks" only looks as if it had a prefix, so the whole name is tried too.
        candidates = [spell(flat), spell(f"{self._denoiser}_{flat}")]
        for component, prefix in ((self._denoiser, _DENOISER), *_TEXT_ENCODERS.items()):
            if match := prefix.match(flat):
                candidates.append(spell(f"{component}_{flat[match.end() :]}"))
        if match := _ANY_TEXT_ENCODER.match(flat):
            anywhere = {spell(f"{component}_{flat[match.end() :]}") for component in self._text_encoders}
            if len(found := anywhere & layers.keys()) == 1:
                candidates += found
        return next((layers[each] for each in candidates if each in layers), None)


def without_compile_prefix(key: str) -> str:
    return _COMPILED.sub("", key)


def bare_name(name: str) -> str:
    """The name, without the prefix that stands for the denoiser."""
    return _PREFIX.sub("", name)


def flat_name(name: str) -> str:
    flat = name.replace(".", "_")
    for pattern, replacement in _RESPELLINGS:
        flat = pattern.sub(replacement, flat)
    return flat


def unnumbered(name: str) -> str:
    """The name without its numbers, which is the same for one layer in each of a model's blocks."""
    return re.sub(r"(?<![^_])\d+(?=_)", "#", flat_name(name))


def renamed_norm(name: str) -> str:
    flat = bare_name(name).replace(".", "_")
    renamed = (new for old, template in _ORIGINAL_NAMES.items() if (new := re.sub(old, template, flat)) != flat)
    return next((f"lora_unet_{new}" for new in renamed), name)


def text_encoder_of(name: str) -> str | None:
    """The component that a name's prefix suggests, if it is a text encoder."""
    flat = flat_name(name)
    named = (component for component, prefix in _TEXT_ENCODERS.items() if prefix.match(flat))
    return next(named, "text_encoder" if _ANY_TEXT_ENCODER.match(flat) else None)
