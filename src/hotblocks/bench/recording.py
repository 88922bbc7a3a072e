"""A real checkpoint's step: the denoiser's arguments in the first step of a real pipeline call."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from PIL import Image

from hotblocks.bench.case import Case
from hotblocks.bench.step import Step
from hotblocks.errors import HotblocksError, first_line

DEFAULT_PROMPT = "a red fox asleep in the snow"


class _StepRecordedError(Exception):
    """Carries the step out of the pipeline, which need not go on."""


def record_step(pipe: Any, denoiser: torch.nn.Module, case: Case) -> Step:
    """Call the pipeline, and stop it at the denoiser's first call, whose arguments are the step."""

    def stop(_: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        raise _StepRecordedError(Step(args, kwargs).map(torch.clone))

    arguments = _call_arguments(pipe, case)
    pipe.set_progress_bar_config(disable=True)
    with denoiser.register_forward_pre_hook(stop, with_kwargs=True):
        try:
            pipe(**arguments)
        except _StepRecordedError as recorded:
            return recorded.args[0]
        except (RuntimeError, TypeError, ValueError) as error:
            raise HotblocksError(
                f"{type(pipe).__name__} failed before its first step ({first_line(error)}). "
                "Try another size or batch, or the model's text-to-image pipeline."
            ) from error
    raise HotblocksError(f"{type(pipe).__name__} never called its denoiser's forward. Use another pipeline.")


def _call_arguments(pipe: Any, case: Case) -> dict[str, Any]:
    accepted = inspect.signature(pipe.__call__).parameters
    spellings = {"prompt": "prompt", "height": "height", "width": "width", "frames": "num_frames"}
    case.refuse(*(setting for setting, name in spellings.items() if name not in accepted))
    picture = Image.radial_gradient("L").resize((case.width or 512, case.height or 512))
    offered = {
        **{name: getattr(case, setting) for setting, name in spellings.items()},
        "prompt": DEFAULT_PROMPT if case.prompt is None else case.prompt,
        "generator": torch.Generator().manual_seed(0),
        "class_labels": [0] * case.batch,
        "mask_image": picture,
        **dict.fromkeys(("image", "control_image"), picture.convert("RGB")),
    }
    batch_names = ("batch_size", "num_images_per_prompt", "num_videos_per_prompt", "class_labels")
    if batch_name := next((name for name in batch_names if name in accepted), None):
        offered.setdefault(batch_name, case.batch)
    elif case.batch > 1:
        raise HotblocksError(f"{case.model} has no use for --batch. Leave it out.")
    return {name: value for name, value in offered.items() if name in accepted and value is not None}
