"""The shortest calls of a pipeline that make it compile all that `generate` would."""

from __future__ import annotations

import gc
import math
import re
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from hotblocks.cli.presets import Preset, find_preset
from hotblocks.cli.progress import Display
from hotblocks.errors import HotblocksError
from hotblocks.options import Options
from hotblocks.tuning.trials import skipping_at_once

if TYPE_CHECKING:
    from hotblocks.cli.call import Call
    from hotblocks.loading import Checkpoint
    from hotblocks.reports import Report

# Schedules that stretch to a final sigma divide by zero with one step, and some models change over after the first.
_STEPS = 2
_PROMPT = "a lighthouse on a rock at dawn"
_GUIDANCE = 4.0
_STAND_IN_SIDE = 1024
_LONGEST_SIDE, _MOST_FRAMES = 16_384, 10_000


def parse_picture_size(text: str) -> dict[str, int]:
    if re.fullmatch(r"\d{1,6}(x\d{1,6}){0,2}", text, re.ASCII | re.IGNORECASE):
        numbers = [int(part) for part in text.lower().split("x")]
        size = dict(zip(("width", "height", "frames"), numbers * 2 if len(numbers) == 1 else numbers, strict=False))
        if min(numbers) > 0 and max(numbers[:2]) <= _LONGEST_SIDE and size.get("frames", 1) <= _MOST_FRAMES:
            return size
    raise HotblocksError(
        f"{text[:40]!r} is not a size. Write 512, 1024x768 (width first) or, for video, 832x480x81, "
        f"with sides from 1 to {_LONGEST_SIDE}."
    )


@dataclass(frozen=True)
class Warming:
    model: str
    revision: str | None
    preset: Preset | None
    options: Options
    batch: int | None

    @classmethod
    def named(
        cls, name: str, model_path: str | None, revision: str | None, options: Options, batch: int | None
    ) -> Warming:
        preset = find_preset(name, model_path)
        if preset is not None and preset.lora is not None:
            raise HotblocksError(
                f"{name} adds a LoRA, which `warm` does not load. Run `hotblocks generate {name}` once."
            )
        if options.step_cache and options.step_cache.threshold:  # A UNet's skipped step is a graph of its own.
            options = replace(options, step_cache=skipping_at_once(options.step_cache))
        return cls(name if preset is None else model_path or preset.model, revision, preset, options, batch)

    def run(self, sizes: dict[str, dict[str, int]]) -> dict[str, Report]:
        from hotblocks.loading import open_checkpoint
        from hotblocks.setup.placement import choose_device, choose_dtype

        # A mistake in either should not wait for a download.
        choose_dtype(self.options.dtype or "auto", choose_device(self.options.device or "auto"), has_vae=True)
        display, reports = Display(), {}
        with display.catching_warnings(), display.catching_logs():
            checkpoint = open_checkpoint(self.model, self.revision)
            if self.preset is not None:
                checkpoint = self.preset.with_own_pipeline(checkpoint)
            calls = {name: self._calls(checkpoint.pipeline_class, size) for name, size in sizes.items()}
            for name in calls:
                reports[name] = self._warm(
                    checkpoint, calls[name], [c for each in calls.values() for c in each], display
                )
                gc.collect()  # the next load plans by the memory that is free
        return reports

    def _warm(self, checkpoint: Checkpoint, calls: list[Call], all_calls: list[Call], display: Display) -> Report:
        """Each size gets a load of its own: the size decides what is streamed, and that decides the graphs."""
        from hotblocks import api
        from hotblocks.memory.activations import Picture

        picture = Picture(**{name: calls[0].given.get(name) for name in ("height", "width", "frames", "batch")})
        with display.loading(checkpoint.name):
            pipe = api.load_checkpoint(checkpoint, self.options, picture)
        for call in all_calls:  # a bad size should not wait for the others to compile
            call.check_against(pipe)
        for call in calls:
            with display.denoising(pipe):
                call.run(pipe, 0)
        return api.report(pipe)

    def _calls(self, pipeline_class: Any, size: dict[str, int]) -> list[Call]:
        from hotblocks.cli.call import Call

        defaults = self.preset.flags if self.preset else {}
        bare = Call(pipeline_class, {}, defaults)
        takes = bare.parameter_of
        if "frames" in size and "frames" not in takes:
            raise HotblocksError(f"{bare.name} makes no video. Leave the frames out of the size.")
        # Image-to-image runs only this fraction of the steps.
        strength = getattr(bare.accepted.get("strength"), "default", None)
        steps = _STEPS + bool(self.options.step_cache)
        steps = math.ceil(steps / strength) if isinstance(strength, float) and strength > 0 else steps
        wanted: dict[str, Any] = {"prompt": _PROMPT, "steps": steps, **size}
        flags = {"batch": self.batch, **{name: value for name, value in wanted.items() if name in takes}}
        if "image" in takes and (
            images := self._stand_ins(Call(pipeline_class, flags, defaults), {**defaults, **size})
        ):
            flags["image"] = images
            if "mask" in takes:
                flags["mask"] = images[0].convert("L").point(lambda _: 255)
        elif size and "width" not in takes:
            raise HotblocksError(f"{bare.name} makes only one size. Leave the sizes out.")

        guidances: list[dict[str, Any]] = [{}]
        if "true_cfg_scale" in takes:  # It calls the model twice a step, once just as without guidance.
            guidances = [{"true_cfg_scale": _GUIDANCE, "negative_prompt": " "}]
        elif "guidance_scale" in takes:  # It doubles the batch.
            guidances = [{"guidance_scale": _GUIDANCE}, {"guidance_scale": 0.0}]
        calls = [Call(pipeline_class, flags | guidance, defaults) for guidance in guidances]
        try:
            calls[0].check_complete()
        except HotblocksError:
            raise HotblocksError(
                f"{bare.name} needs an input that `warm` cannot make up. Run it once instead, which stores its graphs."
            ) from None
        return calls

    def _stand_ins(self, without: Call, size: dict[str, Any]) -> list[Any]:
        """Input images, for a pipeline that cannot do without."""
        from PIL import Image

        count = len(self.preset.images) if self.preset else 0
        try:
            without.check_complete()
        except HotblocksError:
            count = count or 1
        return [
            Image.new("RGB", (size.get("width", _STAND_IN_SIDE), size.get("height", _STAND_IN_SIDE)), "gray")
        ] * count
