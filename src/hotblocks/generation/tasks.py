"""Which of a model's pipelines a request's images call for: image-to-image, inpainting or ControlNet."""

from __future__ import annotations

import inspect
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from hotblocks.errors import HotblocksError
from hotblocks.loading import Checkpoint
from hotblocks.loading.controlnets import accepted_classes, open_controlnet, with_controlnets


def for_task(
    checkpoint: Checkpoint, given: Collection[str], controlnets: Sequence[str], *, headers_only: bool
) -> Checkpoint:
    """The checkpoint with the pipeline class that takes the inputs `given`, or with its own if no other fits."""
    own = checkpoint.pipeline_class
    takes = inspect.signature(own.__call__).parameters
    # Stable Diffusion's ControlNet pipelines call their control image `image`.
    image_is_taken = "control_image" in given and "control_image" not in takes and bool(accepted_classes(own))
    lacks_image = "image" in given and ("image" not in takes or image_is_taken)
    if not (controlnets or lacks_image or ("mask" in given and "mask_image" not in takes)):
        return checkpoint
    from diffusers.pipelines import auto_pipeline  # slow, since it imports most pipelines

    from_text = auto_pipeline.AUTO_TEXT2IMAGE_PIPELINES_MAPPING
    from_image = auto_pipeline.AUTO_IMAGE2IMAGE_PIPELINES_MAPPING
    inpainting = auto_pipeline.AUTO_INPAINT_PIPELINES_MAPPING
    pairs = (pair for table in (from_text, from_image, inpainting) for pair in table.items())
    family = next((key for key, found in pairs if found is own), "")
    table = inpainting if "mask" in given else from_image if "image" in given else from_text
    if not controlnets:
        other = table.get(family)
        return replace(checkpoint, pipeline_class=other) if other and _has_parts_for(other, own) else checkpoint
    stem = family.partition("-controlnet")[0] + "-controlnet"
    candidates = [
        table.get(stem),
        table.get(f"{stem}-union"),
        from_text.get(f"{stem}-inpaint") if "mask" in given else None,
    ]
    usable = [other for other in candidates if other and _has_parts_for(other, own)]
    if not usable:
        task = " with --mask" if "mask" in given else " with --image" * ("image" in given)
        raise HotblocksError(
            f"diffusers has no ControlNet pipeline{task} for a {own.__name__}. Leave --controlnet out."
        )
    nets = [open_controlnet(source, checkpoint, headers_only=headers_only) for source in controlnets]
    chosen = next((other for other in usable if nets[0].model_class.__name__ in accepted_classes(other)), usable[0])
    return with_controlnets(replace(checkpoint, pipeline_class=chosen), nets)


def _has_parts_for(other: Any, own: Any) -> bool:
    parameters = inspect.signature(other.__init__).parameters
    needed = {name for name, parameter in parameters.items() if parameter.default is parameter.empty}
    return needed <= {*inspect.signature(own.__init__).parameters, *other._optional_components, "controlnet"}
