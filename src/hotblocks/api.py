"""The public functions."""

from __future__ import annotations

import os
from collections import Counter
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import nn

from hotblocks import _torch, survey
from hotblocks.errors import HotblocksError
from hotblocks.loading import load_pipeline, open_checkpoint
from hotblocks.options import Options
from hotblocks.placement import Placement, cast, choose_placement
from hotblocks.runtime.install import install, session_of, uninstall
from hotblocks.runtime.report import EagerRecord, Report

Model = TypeVar("Model")


def optimize(model: Model, **options: Any) -> Model:
    """Make a diffusers pipeline, or any module, run compiled. Changes it in place, and returns it.

    Blocks compile at their first call, or load from the store. Calling this again replaces the options:
    `device`, `dtype`, `mode`, `cuda_graphs`, `backend`, `compile` and `strict`. With none, it keeps device and dtype.
    """
    chosen = Options.from_keywords(options)
    components = _components(model)
    # A bare module does not show whether it works on pixels, so it is taken at its word when asked for "auto".
    has_vae = isinstance(model, nn.Module) or any(map(survey.is_autoencoder, components.values()))
    current = _main_weight(components).device
    placement = choose_placement(chosen.device, chosen.dtype, current=current, has_vae=has_vae)
    if placement.dtype is not None:
        for component in components.values():
            cast(component, placement.dtype)
    return _apply(model, chosen, placement)


def load(model: str | os.PathLike[str], *, revision: str | None = None, **options: Any) -> Any:
    """Load a diffusers pipeline from a hub id or a folder, and optimize it. `device` and `dtype` default to "auto"."""
    chosen = Options.from_keywords(options)
    device, dtype = chosen.device or "auto", chosen.dtype or "auto"
    choose_placement(device, dtype, current=torch.device("cpu"), has_vae=True)  # a typo fails before the download
    checkpoint = open_checkpoint(model, revision)
    placement = choose_placement(device, dtype, current=torch.device("cpu"), has_vae=checkpoint.has_vae)
    assert placement.dtype is not None
    return _apply(load_pipeline(checkpoint, placement.dtype), chosen, placement)


def restore(model: Model) -> Model:
    """Make it plain eager PyTorch again. Device and dtype stay as they are."""
    for component in _components(model).values():
        uninstall(component)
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
    weight = _main_weight(components)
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
        notes=list(dict.fromkeys(note for session in sessions for note in session.notes)),
    )


def _apply(model: Any, options: Options, placement: Placement) -> Any:
    in_pipeline = not isinstance(model, nn.Module)
    if placement.device is not None:
        model.to(placement.device)
    for name, component in _components(model).items():
        by_design = survey.why_eager(component, in_pipeline=in_pipeline)
        if by_design and session_of(component) and options.compile:
            continue  # The user may have optimised this one directly.
        session = install(component, name, replace(options, compile=False) if by_design else options)
        for note in placement.notes:
            session.note(note)
        if not by_design and (getattr(model, name) if in_pipeline else model) is not component:
            session.note(f"Took torch.compile off {name}, to compile it block by block.")
            if in_pipeline:
                setattr(model, name, component)
            else:
                model = component
    return model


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


def _main_weight(components: dict[str, nn.Module]) -> torch.Tensor:
    """The denoiser's largest weight, which stands for the model's device and dtype."""
    denoisers = [model for model in components.values() if not survey.why_eager(model, in_pipeline=True)]
    weights = (weight for model in denoisers or components.values() for weight in model.parameters())
    return max(weights, key=torch.Tensor.numel, default=torch.empty(0))
