"""What the options `bundle` and `backend` ask of the others, settled before a model is changed."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import nn

from hotblocks.bundles.folder import Bundle, open_bundle
from hotblocks.bundles.serving import Serving, match
from hotblocks.compiler.backends import ENGINES
from hotblocks.dtypes import dtype_name
from hotblocks.errors import HotblocksError
from hotblocks.options import Options
from hotblocks.placement import choose_device, choose_dtype

NO_BUDGET = "A bundle cannot stream its weights, and an engine keeps a copy of them."


def suited(options: Options) -> tuple[Options, list[str]]:
    """With a device and dtype that the bundle or the engine can use, where hotblocks is to choose. And why."""
    manifest = None if options.bundle is None else _opened(options.bundle, options).manifest
    backend, notes = manifest["backend"] if manifest else options.backend, []
    device = choose_device(options.device or "auto")
    needs_cpu = backend == "openvino" or (backend == "aoti" and manifest is not None)
    needs_cpu = needs_cpu or (backend == "onnx" and ENGINES[backend].why_unusable(device) is not None)
    if needs_cpu and options.device in (None, "auto") and device.type != "cpu":
        notes.append(f"Chose cpu: the {backend} back end cannot run on {device} here.")
        options, device = replace(options, device="cpu"), torch.device("cpu")
    if options.dtype in (None, "auto") and (manifest or (backend == "onnx" and device.type == "cpu")):
        dtype = manifest["dtype"] if manifest else "float32"
        notes.append(f"Chose {dtype}: {'the bundle was made in it' if manifest else 'ONNX Runtime needs it on a CPU'}.")
        options = replace(options, dtype=dtype)
    if manifest is None and options.compile:
        check_engine(backend, device)
    return options, notes


def check_engine(backend: str, device: torch.device) -> None:
    """It was asked for by name, so running eager in its place would help nobody."""
    if backend in ENGINES and (reason := ENGINES[backend].why_unusable(device)):
        raise HotblocksError(f"{reason[0].upper()}{reason[1:]}.")


def prepare(components: Mapping[str, nn.Module], options: Options, device: torch.device) -> dict[str, Serving]:
    """The components that run from the bundle, if there is one."""
    if options.parallel == "context" and (options.bundle is not None or options.backend in ENGINES):
        what = f"The {options.backend} back end" if options.bundle is None else "A bundle"
        raise HotblocksError(f'{what} cannot exchange tokens between ranks. Leave it or parallel="context" out.')
    if options.bundle is None:
        if options.compile:
            check_engine(options.backend, device)
        return {}
    bundle = _opened(options.bundle, options)
    if options.backend not in ("auto", backend := bundle.manifest["backend"]):
        raise bundle.refusal(f"it is for the {backend} back end, not {options.backend}. Leave backend out")
    if options.memory not in (None, "auto"):
        raise HotblocksError(f"{NO_BUDGET} Leave out `memory` or `bundle`.")
    settled = {"compile": not options.compile, "cuda_graphs": options.cuda_graphs}
    settled |= {"mode": options.mode != "default", "shapes": options.shapes != "auto"}
    for name in (name for name, is_set in settled.items() if is_set):
        raise HotblocksError(f"A bundle runs as it was exported, so `{name}` cannot change it. Leave one of them out.")
    return match(bundle, components, device)


def _opened(folder: str | os.PathLike[str], options: Options) -> Bundle:
    """Another dtype is refused now: weights that were rounded to it would never match the bundle again."""
    bundle = open_bundle(folder)
    with bundle.reading():
        made_for = bundle.manifest["dtype"]
    if options.dtype is not None and options.dtype != "auto":
        asked = dtype_name(choose_dtype(options.dtype, torch.device("cpu"), has_vae=True)[0])
        if asked != made_for:
            raise bundle.refusal(f"it was made for {made_for}, not {asked}. Use that dtype")
    return bundle
