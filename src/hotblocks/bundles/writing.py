"""Writes a bundle from a placed model, and checks it against eager."""

from __future__ import annotations

import json
import shutil
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from hotblocks import quantize
from hotblocks.bundles import identity, machine, recording
from hotblocks.bundles.arguments import mapped, masks_among, own_copy, tensors
from hotblocks.bundles.checking import checked_error
from hotblocks.bundles.cutting import ModelExporter
from hotblocks.bundles.folder import FORMAT_VERSION, Bundle, drafted, open_bundle, seal
from hotblocks.bundles.graphs import plain_copy
from hotblocks.bundles.ranges import Range, describe
from hotblocks.bundles.samples import SampleCalls, from_example
from hotblocks.bundles.serving import Serving
from hotblocks.compiler.backends import ENGINES
from hotblocks.compiler.progress import progress
from hotblocks.dtypes import dtype_name
from hotblocks.errors import CannotCompileError, HotblocksError, HotblocksWarning, first_line, is_out_of_memory
from hotblocks.model.blocks import find_blocks, is_autoencoder
from hotblocks.model.chain import Installation
from hotblocks.model.components import main_weight


def check_exportable(denoisers: Mapping[str, nn.Module]) -> None:
    for name, model in denoisers.items():
        if quantize.is_quantized(model):
            raise HotblocksError(f"{name} is quantised, and a bundle holds full-precision weights. Load it again.")
        if reason := identity.obstacle(model):
            raise HotblocksError(f"{name} cannot be exported: {reason}.")
        if is_autoencoder(model):
            raise HotblocksError(f"{name} is entered by `decode`, which no graph would serve. Export its .decoder.")
        if model.training:
            raise HotblocksError(f"{name} is in training mode, and a bundle is for inference. Call .eval() first.")


def write_bundle(
    model: Any,
    denoisers: Mapping[str, nn.Module],
    example: tuple[tuple[Any, ...], dict[str, Any]],
    given: dict[str, Range],
    *,
    static: bool,
    backend: str,
    target: Path,
    overwrite: bool,
) -> Bundle:
    weight = main_weight(denoisers)
    device = weight.device
    own_randomness = torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type)
    with own_randomness, torch.inference_mode(False), torch.no_grad(), torch.autocast(device.type, enabled=False):
        copies = {name: plain_copy(denoiser) for name, denoiser in denoisers.items()}
        if isinstance(model, nn.Module):
            [(name, copy)] = copies.items()
            only, ranges = from_example(copy, *example, given, static=static)
            samples = {name: only}
        else:
            with progress("Recording the pipeline's calls"):
                samples, ranges = recording.record(model, copies, example[1], given, static=static)
        facts: dict[str, Any] = {
            "backend": backend,
            "dtype": dtype_name(weight.dtype),
            "made_with": machine.versions(backend),
            "hardware": machine.hardware(backend, device),
            "ranges": {term: list(sizes) for term, sizes in ranges.items()},
            "models": {},
        }
        with drafted(target, overwrite=overwrite) as draft:
            for name in samples:
                with progress(f"Exporting {name} to {backend}"):
                    _add_model(Bundle(draft, facts), name, denoisers[name], samples[name])
            notes = [note for about in facts["models"].values() for note in about["notes"]]
            notes += [f"{name} was never called, so it is not in the bundle." for name in copies if name not in samples]
            seal(draft, {**facts, "notes": notes})
    return open_bundle(target)


def _add_model(draft: Bundle, name: str, model: nn.Module, samples: SampleCalls) -> None:
    backend = draft.manifest["backend"]
    try:
        exporter = ModelExporter(name, plain_copy(model), samples, backend, draft.folder)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise HotblocksError(
            f"{name} itself does not run at some of {describe(draft.manifest['ranges'])} ({first_line(error)}). "
            "Give ranges that it takes, or fix them with static."
        ) from error
    file = f"{name}.identity.json"
    known = {"format_version": FORMAT_VERSION, **identity.Identity(model).to_json()}
    draft.path(file).write_text(json.dumps(known), encoding="utf-8")
    about: dict[str, Any] = {
        "class": type(model).__name__,
        "dtype": dtype_name(main_weight({name: model}).dtype),
        "identity": file,
        "masks": masks_among(samples.usual),
        "limits": _limits(samples),
        "notes": exporter.notes,
    }
    draft.manifest["models"][name] = about
    failures: list[CannotCompileError] = []
    for way in _ways(exporter):
        try:
            about["graphs"] = way()
            about["errors"] = _errors(draft, exporter, model)
        except CannotCompileError as error:
            failures.append(error)
            exporter.notes.clear()
            shutil.rmtree(draft.folder / name, ignore_errors=True)
        else:
            if failures:
                exporter.notes.insert(0, f"{name} is cut into its blocks, since it cannot be one graph: {failures[0]}.")
                warnings.warn(exporter.notes[0], HotblocksWarning, stacklevel=2)
            return
    reasons = "; and block by block, ".join(dict.fromkeys(map(str, failures)))
    raise HotblocksError(f"{name} cannot be exported to {backend}: {reasons}. Nothing was written.") from failures[-1]


def _ways(exporter: ModelExporter) -> list[Callable[[], list[dict[str, Any]]]]:
    if exporter.backend == "tensorrt" or not exporter.blocks:  # An engine of TensorRT's holds one block's weights.
        return [exporter.as_one_graph]
    if exporter.backend not in ENGINES and find_blocks(exporter.model)[0].path:
        return [exporter.as_blocks]  # Compiling one block takes a minute, and sixty take an hour.
    return [exporter.as_one_graph, exporter.as_blocks]


def _errors(draft: Bundle, exporter: ModelExporter, model: nn.Module) -> list[float]:
    """The bundle's relative errors against eager, measured from its files by the path that users' calls take."""
    samples, errors, digests = exporter.samples, list[float](), dict[str, str]()
    is_fixed = all(least == most for least, most in draft.manifest["ranges"].values())
    serving = Serving(draft, exporter.name, plain_copy(model))
    for sample, eager in list(zip((samples.small, samples.usual), exporter.expected, strict=True))[is_fixed:]:
        try:
            serving.verify()
            if not errors:
                serving.place(Installation())
            got = tensors(serving.run("", serving.model, serving.enter(mapped(own_copy, sample))))
        except Exception as error:
            if is_out_of_memory(error):
                raise
            if isinstance(error, HotblocksError) and isinstance(error.__cause__, CannotCompileError):
                raise CannotCompileError(str(error.__cause__)) from error
            reason = str(error).partition("cannot be used: ")[2].rstrip(".") or first_line(error)
            raise CannotCompileError(f"its graph does not run: {reason}") from error
        errors.append(checked_error(got, eager, exporter.model, sample))
        digests |= serving.eager_check.digests if serving.eager_check else {}
    draft.manifest["models"][exporter.name]["transcripts"] = digests
    return errors


def _limits(samples: SampleCalls) -> dict[str, list[dict[str, Any]]]:
    """The range of each axis of each tensor that the model is called with."""
    calls = [tensors(arguments) for arguments in (samples.small, samples.usual, samples.large)]
    return {
        name: [
            {"least": min(sizes), "most": max(sizes), "terms": samples.terms.get((name, at), [])}
            for at, sizes in enumerate(zip(*(found[name].shape for found in calls), strict=False))
        ]
        for name in calls[0]
        if all(name in found for found in calls)
    }
