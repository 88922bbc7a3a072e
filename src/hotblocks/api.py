"""The public functions."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import nn

from hotblocks import _torch, lora_files, survey
from hotblocks.byte_sizes import format_size
from hotblocks.errors import HotblocksError
from hotblocks.loading import Checkpoint, load_model, load_pipeline, open_checkpoint
from hotblocks.options import Options
from hotblocks.placement import Placement, cast, choose_placement
from hotblocks.plan import Picture, Plan, capacity
from hotblocks.runtime import offload_hooks, tiling
from hotblocks.runtime.budget import Budget, held_bytes
from hotblocks.runtime.install import install, session_of, uninstall
from hotblocks.runtime.pager import Pager
from hotblocks.runtime.report import EagerRecord, Report
from hotblocks.weights import housing
from hotblocks.weights.streamed import StreamedTensor

Model = TypeVar("Model")


def optimize(model: Model, **options: Any) -> Model:
    """Make a diffusers pipeline, or any module, run compiled. Changes it in place, and returns it.

    Blocks compile at their first call, or load from the store. Calling this again replaces the options: `device`,
    `dtype`, `memory`, `mode`, `shapes`, `cuda_graphs`, `backend`, `compile` and `strict`. With none, it keeps device
    and dtype.
    """
    chosen = Options.from_keywords(options)
    components, notes = _components(model), []
    pager = next(iter(_pagers(components)), None)
    name_in_pipeline = pager.name_among_others(model) if pager and chosen.memory is None else None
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
    placement = choose_placement(chosen.device or hooked_device, chosen.dtype, current=current, has_vae=has_vae)
    if hooked_device is not None:
        notes.append("Removed accelerate's offloading hooks, since `memory` takes their place.")
    placement = replace(placement, notes=(*placement.notes, *notes))
    model = _apply(model, chosen, placement, Picture(), take_over_hooks=hooked_device is not None)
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
    return load_checkpoint(open_checkpoint(model, revision, config_from=config_from), chosen)


def load_checkpoint(checkpoint: Checkpoint, options: Options, picture: Picture | None = None) -> Any:
    placement = _placement_for_loading(options, has_vae=checkpoint.has_vae)
    pipe = load_pipeline(checkpoint, placement.dtype)
    whole = [name for name, component in _components(pipe).items() if not housing.has_streamed_weights(component)]
    notes = [f"{name} was loaded whole, since its class or its quantisation needs its own loader." for name in whole]
    placement = replace(placement, dtype=None, notes=(*placement.notes, *notes))
    return _apply(pipe, replace(options, memory=options.memory or "auto"), placement, picture or Picture())


def plan_checkpoint(checkpoint: Checkpoint, options: Options, picture: Picture | None = None) -> Plan:
    """The plan that `load_checkpoint` would carry out, from the configs and the files' headers."""
    placement = _placement_for_loading(options, has_vae=checkpoint.has_vae)
    assert placement.device is not None and placement.dtype is not None
    components = {name: load_model(stored, placement.dtype) for name, stored in checkpoint.models.items()}
    budget = Budget(options.memory or "auto", (picture or Picture()).or_defaults(checkpoint.pipeline_class))
    return budget.plan(components, placement.device)


def plan_of(model: Any) -> Plan | None:
    return next((pager.plan for pager in _pagers(_components(model))), None)


def restore(model: Model) -> Model:
    """Make it plain eager PyTorch again, with all its weights in memory. Device and dtype stay as they are."""
    components = _components(model)
    for pager in _pagers(components):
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
        uninstall(component)
    lora_files.uninstall(model)
    return model


def report(model: Any) -> Report:
    """What this process compiled or loaded for a pipeline or module, what runs eager, and why."""
    components = _components(model)
    sessions = [session for component in components.values() if (session := session_of(component))]
    graphs = [record for session in sessions for record in session.graph_records()]
    eager = [record for session in sessions for record in session.eager_records()]
    for name, component in components.items():
        if reason := _why_left_eager(component, in_pipeline=not isinstance(model, nn.Module)):
            eager.append(EagerRecord(name, reason, by_design=True))
    cuda_graphs: Counter[str] = Counter()
    for session in sessions:
        cuda_graphs.update(session.cuda_graphs.statistics())
    built = [graph.seconds for graph in graphs if graph.source == "compiled"]
    loaded = [graph.seconds for graph in graphs if graph.source == "store"]
    weight = survey.main_weight(components)
    pagers, plan = _pagers(components), plan_of(model)
    notes = [note for source in (*sessions, *pagers) for note in list(source.notes)]  # type: ignore[attr-defined]
    held = held_bytes(components, weight.device)
    notes += filter(None, (pager.outgrown() for pager in pagers))
    return Report(
        device=str(weight.device),
        dtype=str(weight.dtype).removeprefix("torch."),
        compiles=len(built),
        cache_hits=len(loaded),
        compile_seconds=float(sum(built)),
        load_seconds=float(sum(loaded)),
        graphs=graphs,
        eager=eager,
        not_called=[name for session in sessions for name in session.not_called],
        cuda_graphs=dict(cuda_graphs),
        notes=list(dict.fromkeys(notes)),
        peak_weight_bytes=max(held, sum(pager.peak_bytes for pager in pagers)),
        bytes_moved_per_step=sum(pager.bytes_moved_per_step() for pager in pagers),
        weight_wait_seconds=float(sum(pager.seconds_waited() for pager in pagers)),
        plan=plan.to_dict() if plan else None,
    )


def _placement_for_loading(options: Options, *, has_vae: bool) -> Placement:
    device, dtype = options.device or "auto", options.dtype or "auto"
    return choose_placement(device, dtype, current=torch.device("cpu"), has_vae=has_vae)


def _apply(model: Any, options: Options, placement: Placement, picture: Picture, take_over_hooks: bool = False) -> Any:
    """Plan first, so that a budget which is refused leaves the model as it was. What streams is never placed whole."""
    components = _components(model)
    if options.memory is None:
        _place(model, placement)
        return _install(model, options, placement.notes, None)
    for pager in _pagers(components):
        pager.release()
    device = placement.device or survey.main_weight(components).device
    budget = Budget(options.memory, picture.or_defaults(type(model)))
    planned = components if placement.device else survey.on_device(components, device)
    plan = budget.plan(planned, device, placement.dtype)
    if take_over_hooks:
        offload_hooks.take_over(model, components.values())
        plan = budget.plan(planned, device, placement.dtype)  # The weights that come back may be tied otherwise.
    for name, component in components.items():
        if plan.phase_of(name):
            if placement.dtype is not None and placement.dtype.itemsize < 4:
                cast(component, placement.dtype)  # so that the smaller form is the one that is kept
            housing.move_out(component, device)
    _place(model, placement)
    notes = list(placement.notes)
    if plan.streams and options.memory == "auto":
        notes.append(f"Chose memory={format_size(plan.weight_bytes)}: the whole model would leave too little free.")
    model = _install(model, options, notes, plan)
    Pager(budget).start(components, plan)
    return model


def _place(model: Any, placement: Placement) -> None:
    for component in _components(model).values():
        cast(component, placement.dtype)
    if placement.device is not None:
        model.to(placement.device)


def _install(model: Any, options: Options, notes: Sequence[str], plan: Plan | None) -> Any:
    in_pipeline = not isinstance(model, nn.Module)
    for name, component in _components(model).items():
        by_design = survey.why_eager(component, in_pipeline=in_pipeline)
        own_options = replace(options, compile=False) if by_design else options
        if by_design and options.compile and (earlier := session_of(component)) and earlier.options.compile:
            own_options = earlier.options  # The user optimised this one directly.
        session = install(component, name, own_options, cut=plan is not None and not plan.keeps_whole(name))
        if plan is not None:
            tiling.install(component, session)
        for note in notes:
            session.note(note)
        if not by_design and (getattr(model, name) if in_pipeline else model) is not component:
            session.note(f"Took torch.compile off {name}, to compile it block by block.")
            if in_pipeline:
                setattr(model, name, component)
            else:
                model = component
    lora_files.install(model)
    return model


def _pagers(components: dict[str, nn.Module]) -> list[Pager]:
    sessions = filter(None, map(session_of, components.values()))
    return list(dict.fromkeys(session.pager for session in sessions if session.pager))


def _components(model: Any) -> dict[str, nn.Module]:
    """A pipeline's models by name, or a module by the name of its class."""
    if isinstance(model, nn.Module):
        module = _torch.unwrap_compiled(model)
        return {type(module).__name__: module}
    attributes = vars(model) if hasattr(type(model), "components") else {}
    found = {name: _torch.unwrap_compiled(value) for name, value in attributes.items() if isinstance(value, nn.Module)}
    if not found:
        hint = " To load one by name, use hotblocks.load." if isinstance(model, str | os.PathLike) else ""
        raise HotblocksError(f"Expected a diffusers pipeline or a torch.nn.Module, not a {type(model).__name__}.{hint}")
    return found


def _why_left_eager(component: nn.Module, *, in_pipeline: bool) -> str | None:
    session = session_of(component)
    if session and session.options.compile:
        return None
    if session is None:
        return "it has not been optimised. Call hotblocks.optimize"
    return survey.why_eager(component, in_pipeline=in_pipeline) or "compiling was turned off"
