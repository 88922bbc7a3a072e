"""Turning the flags of `generate` into one call of a pipeline, and its result into pixels."""

from __future__ import annotations

import inspect
import math
import re
from typing import Any

import numpy as np
import torch

from hotblocks.cli.option_flags import flag as _flag
from hotblocks.cli.sizes import check_sizes, default_side
from hotblocks.errors import HotblocksError, first_line

# For each flag, the names that pipelines give it.
_PARAMETERS = {
    "prompt": ("prompt",),
    "negative_prompt": ("negative_prompt",),
    "image": ("image",),
    "steps": ("num_inference_steps",),
    "height": ("height",),
    "width": ("width",),
    "frames": ("num_frames", "video_length", "frames"),
    "guidance_scale": ("guidance_scale",),
    "true_cfg_scale": ("true_cfg_scale",),
    "batch": ("num_images_per_prompt", "num_videos_per_prompt", "batch_size"),
    "seed": ("generator",),
}
# `image=None` is the default both where it is optional and where it is not, so only the class's name tells.
_NEEDS_IMAGE = re.compile("Edit|Img2Img|ImageTo|Image2|Inpaint|Fill|Upscale|Pix2Pix|Variation|Depth")
# These read a list of images as a batch, one for each prompt, and not as several references for one picture.
_TAKES_ONE_IMAGE = re.compile("EditPipeline|Kontext|Img2Img|ImageTo|Image2|Upscale|Pix2Pix|Variation")


class Call:
    """One call, checked first against the pipeline's class, which needs no weights, then against the pipeline."""

    def __init__(self, pipeline_class: Any, flags: dict[str, Any], preset_flags: dict[str, Any]) -> None:
        self.name = pipeline_class.__name__
        self.typed = {name: value for name, value in flags.items() if value is not None}
        self.given = preset_flags | self.typed
        self.accepted = dict(list(inspect.signature(pipeline_class.__call__).parameters.items())[1:])
        self.parameter_of = {
            flag: found[0]
            for flag, names in _PARAMETERS.items()
            if (found := [name for name in names if name in self.accepted])
        }
        self.makes_video = "frames" in self.parameter_of
        self._check_flags()

    def _check_flags(self) -> None:
        makes_audio = not self.makes_video and any(name.startswith("audio_") for name in self.accepted)
        if makes_audio or "output_type" not in self.accepted:
            raise HotblocksError(f"{self.name} makes neither images nor video. Call it from Python, by hotblocks.load.")
        usable = [*self.parameter_of, *["fps"] * self.makes_video]
        if unusable := [_flag(name) for name in self.given if name not in usable]:
            listed = ", ".join(map(_flag, [*usable, "scheduler"]))
            raise HotblocksError(f"{self.name} cannot use {' or '.join(unusable)}. It takes {listed}.")

    def check_complete(self) -> None:
        required = {
            name
            for name, parameter in self.accepted.items()
            if (parameter.default is parameter.empty and parameter.kind is parameter.POSITIONAL_OR_KEYWORD)
            or name == "prompt"
            or (name == "image" and _NEEDS_IMAGE.search(self.name))
            or (name == "mask_image" and re.search("Inpaint|Fill", self.name))
        }
        if no_flag := sorted(required - set(self.parameter_of.values())):
            raise HotblocksError(
                f"{self.name} needs {no_flag[0]}, which has no flag. Call it from Python, by hotblocks.load."
            )
        missing = [flag for flag, name in self.parameter_of.items() if name in required and flag not in self.given]
        if missing:
            raise HotblocksError(f"{self.name} needs {' and '.join(map(_flag, missing))}. Add it to the command.")
        if len(self.given.get("image", ())) > 1 and _TAKES_ONE_IMAGE.search(self.name):
            raise HotblocksError(f"{self.name} takes one --image. Run it once for each.")

    def value(self, flag: str) -> Any:
        """What was given, or else the pipeline's default."""
        if flag in self.given or flag not in self.parameter_of:
            return self.given.get(flag)
        return self.accepted[self.parameter_of[flag]].default

    def check_against(self, pipe: Any) -> None:
        check_sizes(pipe, self.given.get("height"), self.given.get("width"), self.given.get("frames"))
        config = getattr(getattr(pipe, "scheduler", None), "config", {})
        if "beta_schedule" in config:
            most = config["num_train_timesteps"] - config.get("steps_offset", 0)
            if self.given.get("steps", 0) > most:
                raise HotblocksError(f"This model's schedule has {most} steps. Use --steps {most} or fewer.")
            # Image-to-image runs only this fraction of the steps, rounded down.
            strength = getattr(self.accepted.get("strength"), "default", None)
            if isinstance(strength, float) and 0 < self.given.get("steps", most) * strength < 1:
                least = math.ceil(1 / strength)
                raise HotblocksError(f"{self.name} would run none of so few steps. Use --steps {least} or more.")

    def idle_flags(self, pipe: Any) -> list[str]:
        """A notice for each flag that the pipeline accepts, and with these weights or values ignores."""
        notices = []
        negative = "negative_prompt" in self.typed
        if (true_scale := self.value("true_cfg_scale")) is not None:
            config = getattr(getattr(pipe, "transformer", None), "config", {})
            if "guidance_scale" in self.given and not config.get("guidance_embeds", True):
                notices.append("--guidance-scale has no effect on this model. Its guidance is --true-cfg-scale.")
            if negative and true_scale <= 1:
                notices.append("--negative-prompt has no effect unless --true-cfg-scale is above 1.")
            if true_scale > 1 and self.value("negative_prompt") is None:
                notices.append(
                    f'Guidance (--true-cfg-scale {true_scale:g}) is off without --negative-prompt (" " will do).'
                )
        elif negative and (scale := self.value("guidance_scale")) is not None and scale <= 1:
            notices.append("--negative-prompt has no effect on most models unless --guidance-scale is above 1.")
        return notices

    def run(self, pipe: Any, seed: int) -> np.ndarray:
        """uint8 images (batch, height, width, channels), or videos with frames after the batch."""
        values = {**self.given, "seed": torch.Generator().manual_seed(seed)}
        if len(values.get("image", ())) == 1:
            values["image"] = values["image"][0]
        if ("height" in values) != ("width" in values) and (side := default_side(pipe)):
            values = {"height": side, "width": side, **values}
        arguments = {name: values[flag] for flag, name in self.parameter_of.items() if flag in values}
        # Unconditional pipelines call .numpy() on the model's dtype, which fails for bfloat16. The rest convert
        # first, and their "pt" is not always scaled to 0..1.
        as_tensor = pipe.dtype == torch.bfloat16 and not {"prompt", "image"} & self.accepted.keys()
        try:
            result = pipe(**arguments, output_type="pt" if as_tensor else "np")
        except ValueError as error:
            raise HotblocksError(f"{self.name} refused these flags ({first_line(error)}). Change them.") from error
        except TypeError as error:
            if "BFloat16" not in str(error):
                raise
            raise HotblocksError(f"{self.name} does not work in bfloat16. Use --dtype fp32.") from None
        return self._pixels(result)

    def _pixels(self, result: Any) -> np.ndarray:
        values = next((result[key] for key in ("images", "frames", "videos", "video") if key in result), None)
        if isinstance(values, torch.Tensor):
            values = values.float().movedim(-3, -1).cpu()
        values = np.asarray(values)
        if values.ndim != 4 + self.makes_video:
            raise HotblocksError(f"{self.name} made no images or video. Call it from Python, by hotblocks.load.")
        if not np.isfinite(values).all():
            raise HotblocksError(
                "The result holds NaNs, so nothing was written. Try --dtype fp32 or less guidance, or check the model."
            )
        return (values.clip(0, 1) * 255).round().astype(np.uint8)
