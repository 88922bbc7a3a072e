"""A denoiser's samples, from real calls of its pipeline. Each call stops once the denoisers have their arguments."""

from __future__ import annotations

import contextlib
import copy
import inspect
from collections.abc import Mapping
from typing import Any

import torch
from PIL import Image
from torch import nn

from hotblocks.bundles.arguments import Arguments, by_name, masks_among, tensors, with_masks
from hotblocks.bundles.ranges import Range, describe
from hotblocks.bundles.samples import USUAL_BATCH, SampleCalls, Terms, corners, placed, refuse_idle, resized, text_axes
from hotblocks.errors import HotblocksError, first_line, is_out_of_memory

_PROMPT = "a lighthouse on a rock at dawn"
_BATCHES = ("batch_size", "num_images_per_prompt", "num_videos_per_prompt", "class_labels")
_PICTURES = {"image": "RGB", "control_image": "RGB", "mask_image": "L"}
_STEPS = 4  # enough to reach a second denoiser, or for image-to-image to run one
_MOST_TOKENS = 1024
Calls = dict[str, Arguments]  # by denoiser


class _StopPipelineError(Exception):
    """Ends a pipeline's call early."""


def record(
    pipe: Any, models: Mapping[str, nn.Module], kwargs: dict[str, Any], given: dict[str, Range], *, static: bool
) -> tuple[dict[str, SampleCalls], dict[str, Range]]:
    """Records each denoiser's samples, with `models` standing in for the denoisers.

    Which axis follows which range is learnt by changing one range at a time.
    """
    recorder = _PipelineRecorder(pipe, models, kwargs)
    natural = recorder.natural_sizes()
    refuse_idle(given, [*natural, "tokens"], type(pipe).__name__)
    ranges = {term: Range(size, size) if static else _around(term, size) for term, size in natural.items()}
    ranges |= {term: sizes for term, sizes in given.items() if term != "tokens"}
    least, within, most = corners(ranges, natural)
    usual = recorder.first(within)
    masks = {name: masks_among(call) for name, call in usual.items()}

    def at(sizes: dict[str, int], **changes: Any) -> Calls:
        return {name: with_masks(call, masks[name]) for name, call in recorder.calls(sizes, **changes).items()}

    probes = {term: at(within | {term: least[term]}) for term, sizes in ranges.items() if sizes.is_open}
    if "prompt" in recorder.fixed:
        # Where each prompt has its own length, a bundle for one length would serve one prompt. So that stays free.
        probes["tokens"] = at(within, **recorder.with_other_prompt(and_padding=not static or "tokens" in given))
    terms = {name: _moved(usual[name], {term: calls[name] for term, calls in probes.items()}) for name in usual}
    is_open = any(sizes.is_open for sizes in ranges.values())
    # Guidance doubles many pipelines' batch, so the least is without it.
    unguided = recorder.without_guidance() if "batch" in probes else {}
    recorded = [at(least, **unguided), usual, at(most)] if is_open else [usual] * 3

    for name, call in usual.items():
        if "tokens" in given and ["tokens"] not in terms[name].values():  # as with CLIP, which pads to one length
            terms[name] |= {axis: ["tokens"] for axis in text_axes(call)}
    lengths = {name: length for name in usual if (length := _length(usual[name], terms[name]))}
    refuse_idle(given, [*natural, *["tokens"] * bool(lengths)], type(pipe).__name__)
    if lengths:
        longest = max(lengths.values())
        ranges["tokens"] = given.get("tokens", Range(1, max(_MOST_TOKENS, 2 * longest)))
        for index, sizes in enumerate(corners({"tokens": ranges["tokens"]}, {"tokens": longest})):
            calls = recorded[index]
            recorded[index] = calls | {
                name: _with_length(calls[name], terms[name], sizes["tokens"]) for name in lengths
            }
    return {
        name: SampleCalls(recorded[0][name], recorded[1][name], recorded[2][name], terms[name]) for name in usual
    }, ranges


class _PipelineRecorder:
    """Calls a pipeline at chosen sizes, and catches the arguments that it gives its denoisers."""

    def __init__(self, pipe: Any, models: Mapping[str, nn.Module], kwargs: dict[str, Any]) -> None:
        self._pipe, self._models = copy.copy(pipe), dict(models)
        vars(self._pipe).update(models)
        self._pipe.set_progress_bar_config(disable=True)
        self._accepted = inspect.signature(pipe.__call__).parameters
        self._batch = next((name for name in _BATCHES if name in self._accepted), None)
        if self._batch in kwargs:
            raise HotblocksError(f"kwargs cannot hold {self._batch}. Give the number of images as `batch`.")
        if "num_inference_steps" in self._accepted:  # Many swallow a keyword that they do not know.
            for name in (name for name in kwargs if name not in self._accepted):
                raise HotblocksError(f"{type(pipe).__name__} takes no {name}. Leave it out.")
        # True guidance only calls the denoiser once more, and warns when it has no negative prompt.
        offered: dict[str, Any] = {"num_inference_steps": _STEPS, "true_cfg_scale": 1.0}
        offered |= {} if "prompt_embeds" in kwargs else {"prompt": _PROMPT}
        self.fixed = {name: value for name, value in offered.items() if name in self._accepted} | kwargs
        self._draws_pictures = "strength" in self._accepted
        self._varies_prompts = False

    def natural_sizes(self) -> dict[str, int]:
        sizes = {"batch": 1} if self._batch else {}
        if {"height", "strength"} & self._accepted.keys():
            config = getattr(getattr(self._pipe, "unet", None), "config", {})
            latent = getattr(self._pipe, "default_sample_size", config.get("sample_size"))
            side = latent * getattr(self._pipe, "vae_scale_factor", 1) if isinstance(latent, int) else 1024
            sizes |= {term: self._value(term) or side for term in ("height", "width")}
        return sizes

    def first(self, sizes: dict[str, int]) -> Calls:
        """Finds out how the pipeline can be called. Prompts of unequal lengths bring a mask that others may lack."""
        may_vary = sizes.get("batch", 1) > 1 and isinstance(self.fixed.get("prompt"), str)
        may_draw = not self._draws_pictures and bool(_PICTURES.keys() & self._accepted.keys() - self.fixed.keys())
        ways = [(draws, varies) for draws in (self._draws_pictures, *[True] * may_draw) for varies in (may_vary, False)]
        *earlier, last = dict.fromkeys(ways)
        for self._draws_pictures, self._varies_prompts in earlier:
            with contextlib.suppress(HotblocksError):
                return self.calls(sizes)
        self._draws_pictures, self._varies_prompts = last
        return self.calls(sizes)

    def with_other_prompt(self, *, and_padding: bool) -> dict[str, Any]:
        padded = and_padding and self._value("max_sequence_length")
        prompt = f"{self.fixed['prompt']}, seen from a small boat" if isinstance(self.fixed["prompt"], str) else None
        return {"prompt": prompt or self.fixed["prompt"], **({"max_sequence_length": padded - 1} if padded else {})}

    def without_guidance(self) -> dict[str, Any]:
        scale = self._value("guidance_scale")
        return {"guidance_scale": 1.0} if isinstance(scale, int | float) and scale > 1 else {}

    def calls(self, sizes: dict[str, int], **changes: Any) -> Calls:
        names, found = {model: name for name, model in self._models.items()}, {}

        def note(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            if model in names and names[model] not in found:
                found[names[model]] = placed(by_name(model, args, kwargs), model, cast=False)
            if len(found) == len(names):
                raise _StopPipelineError

        kind = type(self._pipe).__name__
        try:
            with contextlib.ExitStack() as hooks, contextlib.suppress(_StopPipelineError):
                for model in names:
                    hooks.enter_context(model.register_forward_pre_hook(note, with_kwargs=True))
                self._pipe(**self._keywords(sizes, self.fixed | changes))
        except Exception as error:
            if is_out_of_memory(error):
                raise
            raise HotblocksError(
                f"{kind} failed at {describe({term: (size, size) for term, size in sizes.items()})} "
                f"({first_line(error)}). Give ranges that it takes, and in Python any `kwargs` that it needs."
            ) from error
        if not found:
            raise HotblocksError(f"{kind} never called its denoiser's forward. Export that module, with `args`.")
        self._models = {name: self._models[name] for name in found}  # Later calls need not wait for the others.
        return found

    def _keywords(self, sizes: dict[str, int], keywords: dict[str, Any]) -> dict[str, Any]:
        batch, size = sizes.get("batch", 1), (sizes.get("width", 512), sizes.get("height", 512))
        offered: dict[str, Any] = {"generator": torch.Generator().manual_seed(0), "width": size[0], "height": size[1]}
        if self._varies_prompts and batch > 1:
            prompt = keywords["prompt"]
            offered["prompt"] = [prompt, *[prompt[: len(prompt) // 2]] * (batch - 1)]
        elif self._batch:
            offered[self._batch] = [0] * batch if self._batch == "class_labels" else batch
        for name, mode in _PICTURES.items():
            if self._draws_pictures and name not in keywords:
                # The size of a reference picture can change the prompt's length, so it stays where it may.
                drawn = Image.linear_gradient("L").convert(mode)
                offered[name] = drawn if "height" in self._accepted else drawn.resize(size)
            elif "height" not in self._accepted and isinstance(keywords.get(name), Image.Image):
                offered[name] = keywords[name].resize(size)  # which is how such a pipeline is told its size
        return keywords | {name: value for name, value in offered.items() if name in self._accepted}

    def _value(self, name: str) -> Any:
        return self.fixed.get(name, self._accepted[name].default if name in self._accepted else None)


def _around(term: str, size: int) -> Range:
    """From half a side to twice it, in steps that every UNet can halve often enough."""
    step = 64 if size >= 128 else 16
    return USUAL_BATCH if term == "batch" else Range(min(size, -(-size // 2 // step) * step), 2 * size)


def _moved(usual: Arguments, probes: Mapping[str, Arguments]) -> Terms:
    terms: Terms = {}
    for term, probe in probes.items():
        others = tensors(probe)
        for name, tensor in tensors(usual).items():
            for axis, (size, other) in enumerate(zip(tensor.shape, others.get(name, tensor).shape, strict=False)):
                if size != other:
                    terms.setdefault((name, axis), []).append(term)
    return terms


def _length(call: Arguments, terms: Terms) -> int | None:
    found = tensors(call)
    return next((found[name].shape[at] for (name, at), by in terms.items() if by == ["tokens"] and name in found), None)


def _with_length(call: Arguments, terms: Terms, length: int) -> Arguments:
    """A call with its tokens cut or repeated to `length`, since no prompt gives a set number of them."""
    found, more = tensors(call), length - (_length(call, terms) or length)
    axes = {(name, at): by for (name, at), by in terms.items() if "tokens" in by and name in found}
    return resized(
        call, {(n, at): length if len(by) == 1 else found[n].shape[at] + more for (n, at), by in axes.items()}
    )
