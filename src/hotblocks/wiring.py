"""Puts a pipeline or module together as its options say: placed, planned for, and with runners installed."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from hotblocks import _torch, attention, lora_files, quantize, survey
from hotblocks.bundles import applying as bundles
from hotblocks.bundles.serving import Serving
from hotblocks.byte_sizes import format_size
from hotblocks.compiler.backends import ENGINES
from hotblocks.errors import HotblocksError
from hotblocks.options import Options
from hotblocks.parallel import applying as parallel
from hotblocks.placement import Placement, cast, weights_to_cast
from hotblocks.plan import Picture, Plan
from hotblocks.runtime import channels_last, offload_hooks, step_cache, tiling
from hotblocks.runtime.budget import Budget
from hotblocks.runtime.install import install, session_of
from hotblocks.runtime.pager import Pager
from hotblocks.runtime.training import NO_TRAINING_IN_A_BUDGET
from hotblocks.survey import components_of
from hotblocks.weights import housing, uploads
from hotblocks.weights.streams import has_own_memory


def apply(model: Any, options: Options, placement: Placement, picture: Picture, take_over_hooks: bool = False) -> Any:
    """Plan first, so that a budget which is refused leaves the model as it was. What streams is never placed whole."""
    components = components_of(model)
    parallel.check(components, options)
    step_cache.check(survey.denoisers(components), options)
    _refuse_to_move_shared_weights(model, options, placement)
    device = placement.device or survey.main_weight(components).device
    _check_attention(components, options, placement)
    _prepare_to_quantize(components, options, device)
    if served := bundles.prepare(components, options, device):
        return _apply_bundle(model, served, options, placement, picture)
    if options.memory is None:
        _quantize(components, options, placement, None)
        return _install(model, options, [*placement.notes, *place(model, placement)], None)
    for pager in pagers_of(components):
        pager.release()
    budget = Budget(options.memory, picture.or_defaults(type(model)), caches_steps=options.step_cache is not None)
    planned = components if placement.device else survey.on_device(components, device)
    plan = budget.plan(planned, device, placement.dtype, options.quantize)
    if take_over_hooks:
        offload_hooks.take_over(model, components.values())
        # The weights that come back may be tied otherwise.
        plan = budget.plan(planned, device, placement.dtype, options.quantize)
    _quantize(components, options, placement, plan)
    for name, component in components.items():
        if plan.phase_of(name):
            if placement.dtype is not None and placement.dtype.itemsize < 4:
                cast(component, placement.dtype)  # so that the smaller form is the one that is kept
            housing.move_out(component, device)
    notes = [*placement.notes, *place(model, placement)]
    if plan.streams and options.memory == "auto":
        notes.append(f"Chose memory={format_size(plan.weight_bytes)}: the whole model would leave too little free.")
    model = _install(model, options, notes, plan)
    Pager(budget).start(components, plan)
    return model


def _apply_bundle(
    model: Any, served: dict[str, Serving], options: Options, placement: Placement, picture: Picture
) -> Any:
    components = components_of(model)
    device = placement.device or survey.main_weight(components).device
    streams = any(map(housing.has_streamed_weights, components.values()))
    if streams and Budget("auto", picture.or_defaults(type(model))).plan(components, device, placement.dtype).streams:
        raise HotblocksError(f"{bundles.NO_BUDGET} This model does not fit on {device}, so leave `bundle` out.")
    for serving in served.values():
        own_device = placement.device or survey.main_weight({"": serving.model}).device
        serving.admit(own_device, placement.dtype, strict=options.strict)
    for component in components.values() if streams else ():
        housing.move_in(component)
    notes = [*placement.notes, *place(model, placement)]
    return _install(model, replace(options, memory=None), notes, None, served)


def _check_attention(components: dict[str, nn.Module], options: Options, placement: Placement) -> None:
    if options.attention == attention.AUTO:
        return
    if options.bundle is not None or options.backend in ENGINES:
        what = f"The {options.backend} back end" if options.bundle is None else "A bundle"
        raise HotblocksError(f"{what} has its own attention kernel. Leave it or `attention` out.")
    denoisers, weight = survey.denoisers(components), survey.main_weight(components)
    # Offloaded weights rest on the CPU. Under diffusers' group offloading, a model's `device` is where it computes.
    own = getattr(next(iter(denoisers.values())), "device", weight.device)
    device = placement.device or offload_hooks.execution_device(components.values()) or torch.device(own)
    attention.check(denoisers, options.attention, device, placement.dtype or quantize.compute_dtype(components))


def _prepare_to_quantize(components: dict[str, nn.Module], options: Options, device: torch.device) -> None:
    denoisers = survey.denoisers(components)
    quantize.check(denoisers, options, offload_hooks.execution_device(denoisers.values()) or device)
    for denoiser in denoisers.values() if options.quantize else ():
        quantize.take_over(denoiser)


def _quantize(components: dict[str, nn.Module], options: Options, placement: Placement, plan: Plan | None) -> None:
    if options.quantize is None:
        return
    for pager in pagers_of(components):
        pager.release()
    for name, denoiser in survey.denoisers(components).items():
        # With no plan of its own, it may still be streaming in a pipeline's.
        streams = bool(plan.phase_of(name)) if plan else housing.has_streamed_weights(denoiser)
        device = placement.device or survey.main_weight({name: denoiser}).device
        quantize.convert(denoiser, options.quantize, placement.dtype, device, streams=streams)


def _refuse_to_move_shared_weights(model: Any, options: Options, placement: Placement) -> None:
    """DDP and FSDP hold on to the weights as they were when wrapped."""
    for held in [model] if isinstance(model, nn.Module) else vars(model).values():
        if isinstance(held, nn.Module) and survey.is_distributed(held):
            if options.memory is not None:
                raise HotblocksError(NO_TRAINING_IN_A_BUDGET)
            if options.quantize is not None and not quantize.is_quantized(held):
                raise HotblocksError("A model under DDP or FSDP cannot be quantised. Optimize it before you wrap it.")
            moves = any(placement.device not in (None, weight.device) for weight in held.parameters())
            if moves or any(weight.dtype != placement.dtype for weight in weights_to_cast(held, placement.dtype)):
                raise HotblocksError(
                    "A model under DDP or FSDP cannot change its device or dtype. Leave both out, or optimize it first."
                )


def place(model: Any, placement: Placement) -> list[str]:
    """Cast and move it. Returns the notes for its report."""
    for component in components_of(model).values():
        cast(component, placement.dtype)
    if (device := placement.device) is None:
        return []
    notes: list[str] = []
    is_staged = device.type != "cpu" and has_own_memory(device)
    with uploads.uploading(notes.append) as upload, uploads.StagedMoves(device, upload) if is_staged else nullcontext():
        model.to(device)
    return notes


def _install(
    model: Any, options: Options, notes: Sequence[str], plan: Plan | None, served: dict[str, Serving] | None = None
) -> Any:
    in_pipeline, served = not isinstance(model, nn.Module), served or {}
    denoisers = survey.denoisers(components_of(model))
    for name, component in components_of(model).items():
        by_design = survey.why_eager(component, in_pipeline=in_pipeline)
        own_name, own_options = name, replace(options, compile=False) if by_design else options
        if by_design and options.compile and (earlier := session_of(component)) and earlier.options.compile:
            own_name, own_options = earlier.name, earlier.options  # The user optimised this one directly.
        own_options = parallel.options_for(component, own_options)
        own_options = replace(own_options, bundle=options.bundle if name in served else None)
        if own_options.bundle is not None or (own_options.compile and own_options.backend in ENGINES):
            housing.unmap(component)
        own_options = replace(own_options, step_cache=options.step_cache if name in denoisers else None)
        of_attention = attention.install(component, options.attention) if name in denoisers else None
        session = install(component, own_name, own_options, cut=plan is not None and not plan.keeps_whole(name))
        session.pipeline = weakref.ref(model) if in_pipeline else None
        if name in served:
            served[name].install(session)
        if _suits_channels_last(getattr(model, name) if in_pipeline else model, component, own_options):
            session.channels_last = channels_last.install(component)
        parallel.install(component, session, tells=not by_design)
        if of_attention and name not in served and options.backend not in ENGINES:
            session.note(f"{name}: {of_attention}")
        if plan is not None:
            tiling.install(component, session)
        for note in notes:
            session.note(note)
        held = getattr(model, name) if in_pipeline else model
        plain = _torch.unwrap_compiled(held)  # the component, or DDP round it
        if not by_design and (plain is not held or (plain is not component and plain.module is not component)):
            session.note(f"Took torch.compile off {name}, to compile it block by block.")
            if plain is not component:
                plain.module = component
            if in_pipeline:
                setattr(model, name, plain)
            else:
                model = plain
    lora_files.install(model)
    return model


def _suits_channels_last(held: nn.Module, component: nn.Module, options: Options) -> bool:
    """DDP and offloading hooks keep the weights' layouts, or copies of them, as they were."""
    is_inductor = options.compile and options.bundle is None and options.backend in ("auto", "inductor")
    is_hooked = any(vars(layer).keys() & {"_hf_hook", "_diffusers_hook"} for layer in component.modules())
    return is_inductor and not is_hooked and not survey.is_distributed(held)


def pagers_of(components: dict[str, nn.Module]) -> list[Pager]:
    sessions = filter(None, map(session_of, components.values()))
    return list(dict.fromkeys(session.pager for session in sessions if session.pager))
