"""`hotblocks.export`."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from hotblocks.bundles.folder import Bundle, check_destination
from hotblocks.bundles.ranges import check_backend, parse_ranges
from hotblocks.bundles.writing import check_exportable, write_bundle
from hotblocks.compiler.backends import aoti
from hotblocks.errors import HotblocksError
from hotblocks.loading import Checkpoint, load_pipeline, open_checkpoint
from hotblocks.memory import offload
from hotblocks.model.components import components_of, denoisers_of, main_weight
from hotblocks.options import Options
from hotblocks.setup.placement import Placement, choose_placement, place

Sizes = int | tuple[int, int] | str | None


def export(
    model: Any,
    output: str | os.PathLike[str],
    *,
    backend: str,
    batch: Sizes = None,
    height: Sizes = None,
    width: Sizes = None,
    tokens: Sizes = None,
    static: bool = False,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    revision: str | None = None,
    overwrite: bool = False,
) -> Bundle:
    """Compile a pipeline's denoisers, or a module, into a folder that `bundle=` runs.

    `model` is a pipeline, a module, or what `load` takes. `backend` is aoti, onnx, openvino or tensorrt. `batch`
    (images), `height` and `width` (pixels) and `tokens` are each one size or a (least, most) pair; `static` fixes
    those that are left out. A module needs `args` and `kwargs` for one call. A pipeline needs none, and is given any
    `kwargs`. `device` and `dtype` change a model in place, as they do in `optimize`.
    """
    check_backend(backend)
    ranges = parse_ranges({"batch": batch, "height": height, "width": width, "tokens": tokens}, static=static)
    target = check_destination(output, overwrite=overwrite)
    if not isinstance(args, tuple | list) or (args and not isinstance(model, nn.Module)):
        raise HotblocksError("`args` is a tuple of a module's arguments. Give a pipeline's by name, as `kwargs`.")
    if isinstance(model, str | os.PathLike | Checkpoint):
        model = _loaded(model, revision, Options(device=device, dtype=dtype, backend=backend))
    else:
        components = components_of(model)
        check_exportable(denoisers_of(components))
        weight = main_weight(components)
        placement = choose_placement(Options(device, dtype, backend=backend), has_vae=True, current=weight.device)
        _check_can_build(backend, placement.device or weight.device, placement.dtype or weight.dtype)
        place(model, placement)
    denoisers, example = denoisers_of(components_of(model)), (tuple(args), dict(kwargs or {}))
    return write_bundle(
        model, denoisers, example, ranges, static=static, backend=backend, target=target, overwrite=overwrite
    )


def _loaded(model: str | os.PathLike[str] | Checkpoint, revision: str | None, options: Options) -> Any:
    is_for_cpu = options.backend == "aoti" and options.device in (None, "auto")
    asked = Options("cpu" if is_for_cpu else options.device or "auto", options.dtype or "auto", backend=options.backend)

    def placement(*, has_vae: bool) -> Placement:
        chosen = choose_placement(asked, has_vae=has_vae)
        _check_can_build(options.backend, chosen.device, chosen.dtype)
        return chosen

    placement(has_vae=False)  # A mistake should not wait for the download.
    checkpoint = model if isinstance(model, Checkpoint) else open_checkpoint(model, revision)
    chosen = placement(has_vae=checkpoint.has_vae)
    pipe = load_pipeline(checkpoint, chosen.dtype)
    for component in components_of(pipe).values():
        offload.move_in(component)
    check_exportable(denoisers_of(components_of(pipe)))
    return pipe.to(chosen.device)


def _check_can_build(backend: str, device: Any, dtype: torch.dtype | None) -> None:
    if backend == "aoti" and (
        reason := 'it is for a CPU. Use device="cpu"' if device.type != "cpu" else aoti.why_unusable(device)
    ):
        raise HotblocksError(f"Cannot build an aoti bundle: {reason}.")
    if backend == "onnx" and device.type == "cpu" and dtype == torch.bfloat16:
        raise HotblocksError('ONNX Runtime cannot compute in bfloat16 on a CPU. Use dtype="fp32" (--dtype fp32).')
