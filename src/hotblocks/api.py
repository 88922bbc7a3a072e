"""The public functions."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import nn

from hotblocks import attention, lora_files, quantize, survey
from hotblocks.bundles import applying as bundles
from hotblocks.byte_sizes import format_size
from hotblocks.errors import HotblocksError
from hotblocks.loading import Checkpoint, load_model, load_pipeline, open_checkpoint
from hotblocks.options import Options
from hotblocks.parallel import applying as parallel
from hotblocks.placement import Placement, choose_placement
from hotblocks.plan import Picture, Plan, capacity
from hotblocks.reporting import plan_of, report
from hotblocks.runtime import offload_hooks
from hotblocks.runtime.budget import Budget
from hotblocks.runtime.install import uninstall
from hotblocks.runtime.report import Report
from hotblocks.survey import components_of
from hotblocks.weights import housing
from hotblocks.weights.streamed import StreamedTensor
from hotblocks.wiring import apply, pagers_of

__all__ = ["Report", "load", "load_checkpoint", "optimize", "plan_checkpoint", "plan_of", "report", "restore"]

Model = TypeVar("Model")


def optimize(model: Model, **options: Any) -> Model:
    """Make a diffusers pipeline, or any module, run compiled. Changes it in place, and returns it.

    Blocks compile at their first call, or load from the store. Calling this again replaces the options: `device`,
    `dtype`, `memory`, `mode`, `shapes`, `cuda_graphs`, `backend`, `bundle`, `compile`, `strict`, `parallel`,
    `attention`, `step_cache` and `quantize`. With none, it keeps device and dtype, and does nothing lossy.
    """
    chosen = Options.from_keywords(options)
    components, notes = components_of(model), []
    pager = next(iter(pagers_of(components)), None)
    name_in_pipeline = pager.name_among_others(model) if pager and chosen.memory is None else None
    if chosen.bundle is not None and name_in_pipeline and pager and pager.plan and pager.plan.streams:
        raise HotblocksError(f"{bundles.NO_BUDGET} Restore the pipeline that {name_in_pipeline} streams in first.")
    if chosen.memory is None and not name_in_pipeline and any(map(housing.has_streamed_weights, components.values())):
        chosen = replace(chosen, memory="auto")  # Reading it all in might take more memory than there is.
        notes += ['No `memory` was given for a model that streams, so it is now "auto".'] if pager else []
    hooked_device = None
    if chosen.memory is not None:
        offload_hooks.refuse(components, accelerate_too=False)
        hooked_device = offload_hooks.execution_device(components.values())
    # A bare module does not show whether it works on pixels, so it is taken at its word when asked for "auto".
    has_vae = isinstance(model, nn.Module) or any(map(survey.is_autoencoder, components.values()))
    current = survey.main_weight(components).device
    device, dtype = chosen.device or hooked_device, chosen.dtype
    if "auto" in (device, dtype):  # A bundle or an engine narrows the choice.
        own_dtype = quantize.compute_dtype(components)
        suited, why = bundles.suited(replace(chosen, device=device or current, dtype=dtype or own_dtype))
        device, dtype, notes = device and suited.device, dtype and suited.dtype, notes + why
    placement = choose_placement(device, dtype, current=current, has_vae=has_vae)
    placement = parallel.placed(placement, chosen, current)
    if hooked_device is not None:
        notes.append("Removed accelerate's offloading hooks, since `memory` takes their place.")
    placement = replace(placement, notes=(*placement.notes, *notes))
    model = apply(model, chosen, placement, Picture(), take_over_hooks=hooked_device is not None)
    if pager and name_in_pipeline:
        pager.rejoin(name_in_pipeline, *components.values())
    return model


def load(
    model: str | os.PathLike[str],
    *,
    revision: str | None = None,
    config_from: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Any:
    """Load a diffusers pipeline from a hub id, a folder or a single file, and optimize it.

    `device`, `dtype` and `memory` default to "auto". `config_from` is a folder or hub id with what a single file lacks.
    """
    chosen = Options.from_keywords(options)
    _placement_for_loading(chosen, has_vae=True)  # a typo fails before the download
    if chosen.parallel == "context":
        parallel.check_checkpoint(open_checkpoint(model, revision, headers_only=True, config_from=config_from), chosen)
    return load_checkpoint(open_checkpoint(model, revision, config_from=config_from), chosen)


def load_checkpoint(checkpoint: Checkpoint, options: Options, picture: Picture | None = None) -> Any:
    placement = _placement_for_loading(options, has_vae=checkpoint.has_vae)
    pipe = load_pipeline(checkpoint, placement.dtype)
    whole = [name for name, component in components_of(pipe).items() if not housing.has_streamed_weights(component)]
    notes = [f"{name} was loaded whole, since its class or its quantisation needs its own loader." for name in whole]
    for name, denoiser in survey.denoisers(components_of(pipe)).items():
        quantize.take_over_loaded(name, denoiser, placement.dtype)
    placement = replace(placement, dtype=None, notes=(*placement.notes, *notes))
    return apply(pipe, replace(options, memory=options.memory or "auto"), placement, picture or Picture())


def plan_checkpoint(checkpoint: Checkpoint, options: Options, picture: Picture | None = None) -> Plan:
    """The plan that `load_checkpoint` would carry out, from the configs and the files' headers."""
    placement = _placement_for_loading(options, has_vae=checkpoint.has_vae)
    assert placement.device is not None and placement.dtype is not None
    components = {name: load_model(stored, placement.dtype) for name, stored in checkpoint.models.items()}
    picture = (picture or Picture()).or_defaults(checkpoint.pipeline_class)
    budget = Budget(options.memory or "auto", picture, caches_steps=options.step_cache is not None)
    for name, denoiser in survey.denoisers(components).items():
        quantize.take_over_loaded(name, denoiser, placement.dtype)
    quantize.check(survey.denoisers(components), options, placement.device)
    return budget.plan(components, placement.device, quantized=options.quantize)


def restore(model: Model) -> Model:
    """Make it plain eager PyTorch again, with all its weights in memory. Device, dtype and quantising stay."""
    components = components_of(model)
    for pager in pagers_of(components):
        pager.release()
    weights = (weight for component in components.values() for weight in component.parameters())
    if absent := [weight for weight in weights if isinstance(weight, StreamedTensor)]:
        needed, (free, _) = sum(weight.nbytes for weight in absent), capacity.free_and_total(absent[0].device)
        if needed > free:
            raise HotblocksError(
                f"Restoring needs {format_size(needed)} on {absent[0].device} for the streamed weights, and "
                f"{format_size(free)} is free. To run eager and stream, use optimize(..., memory=..., compile=False)."
            )
    for component in components.values():
        housing.move_in(component)
        parallel.uninstall(component)
        attention.uninstall(component)
        uninstall(component)
    lora_files.uninstall(model)
    return model


def _placement_for_loading(options: Options, *, has_vae: bool) -> Placement:
    suited, notes = bundles.suited(options)
    cpu = torch.device("cpu")
    placement = choose_placement(suited.device or "auto", suited.dtype or "auto", current=cpu, has_vae=has_vae)
    assert placement.device is not None and placement.dtype is not None
    attention.check_kernel(options.attention, placement.device, placement.dtype)
    quantize.check_options(options, placement.device)
    return parallel.placed(replace(placement, notes=(*placement.notes, *notes)), options, cpu)
