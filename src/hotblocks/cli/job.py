"""One `generate` command, with its flags parsed: planning it, or loading it."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import hotblocks
from hotblocks.byte_sizes import format_size
from hotblocks.cli.lora import apply_loras
from hotblocks.errors import HotblocksError
from hotblocks.options import MemoryLimit, Options

if TYPE_CHECKING:
    from hotblocks.cli.call import Call
    from hotblocks.cli.inputs import Inputs
    from hotblocks.cli.layerwise import Offload
    from hotblocks.cli.lora import Lora, LoraChoice
    from hotblocks.cli.outputs import Destination
    from hotblocks.cli.presets import Preset
    from hotblocks.cli.progress import Display
    from hotblocks.cli.run import Run
    from hotblocks.loading import Checkpoint
    from hotblocks.memory.activations import Picture
    from hotblocks.memory.plans import Plan

DEFAULT_FPS = 16.0


@dataclass(frozen=True)
class Job:
    model: str
    revision: str | None
    preset: Preset | None
    flags: dict[str, Any]  # for the pipeline's call; None where left out
    inputs: Inputs
    config_from: str | None
    transformer: str | None
    scheduler: str | None
    lora: Lora | None
    loras: list[LoraChoice]
    options: dict[str, Any]
    offload: Offload | None
    vae_modes: list[str]
    warmup: int = 0
    repeat: int = 1

    def plan(self, display: Display) -> tuple[Checkpoint, Plan]:
        """Downloads no weights, and reads none of the model's."""
        images = self._read_images()
        from hotblocks import api

        with display.catching_logs():
            checkpoint, call = self._open(images, headers_only=True)
            for lora in (self.lora, *self.loras):
                if lora is not None and lora.path is not None:
                    lora.check_against(checkpoint)
            with display.loading(checkpoint.name):
                plan = api.resolve_checkpoint(checkpoint, self._options(), _picture(call)).plan
                assert plan is not None
        self._warn_of_idle_offload_flags(checkpoint, display)
        return checkpoint, plan

    @contextmanager
    def loaded(self, destination: Destination | None, display: Display) -> Iterator[Run]:
        """`destination` is None on a rank that writes nothing."""
        images = self._read_images()
        from hotblocks import api
        from hotblocks.cli.run import Run

        started = time.perf_counter()
        with display.catching_logs():
            # Headers are enough to tell whether a LoRA, a ControlNet, an image or a split fits, with no download.
            splits = self.options.get("parallel") == "context"
            checks_first = bool(self.lora or self.loras or images or self.inputs.controlnet or splits)
            checkpoint, call = self._open(images, headers_only=checks_first)
            call.check_complete()
            if destination is not None:
                destination.check_kind(video=call.makes_video)
            if lora := self.lora and self.lora.downloaded():
                lora.check_against(checkpoint)
            loras = [choice.downloaded() for choice in self.loras]
            for choice in loras:
                choice.check_against(checkpoint)
            if checks_first:
                checkpoint, call = self._open(images, headers_only=False)
            with display.loading(checkpoint.name):
                pipe = api.load_checkpoint(checkpoint, self._options(), _picture(call))
                self._adjust(pipe)
                call.check_against(pipe)
                if lora:
                    lora.apply(pipe)
                apply_loras(pipe, loras)
            plan = api.plan_of(pipe)
            self._say_what_was_chosen(pipe, plan, display)
            self._warn_of_idle_offload_flags(checkpoint, display)
            for notice in call.idle_flags(pipe):
                display.warn(notice)

            yield Run(self, checkpoint, pipe, call, lora, loras, time.perf_counter() - started, display)

    def equivalent_memory(self, plan: Plan) -> str | None:
        """The --memory that the offloading flags amount to, if there are any."""
        return None if self.offload is None else format_size(plan.weight_bytes)

    def equivalence_lines(self, plan: Plan) -> list[str]:
        memory = self.equivalent_memory(plan)
        return [f"The offloading flags amount to --memory {memory}."] if memory else []

    def _read_images(self) -> dict[str, Any]:
        from hotblocks.cli.samples import draw_sample

        flags = self.inputs.read()
        if "image" not in flags and self.preset is not None and self.preset.images:
            size = self.preset.flags["width"], self.preset.flags["height"]
            flags["image"] = [draw_sample(name, *size) for name in self.preset.images]
        return flags

    def _open(self, images: dict[str, Any], *, headers_only: bool) -> tuple[Checkpoint, Call]:
        from hotblocks.cli.call import Call
        from hotblocks.cli.tasks import for_task
        from hotblocks.loading import open_checkpoint
        from hotblocks.parallel import install as parallel
        from hotblocks.setup.resolve import placement_for_loading

        placement_for_loading(self._options(), has_vae=True)  # A mistake in these should not wait for a download.
        checkpoint = open_checkpoint(
            self.model,
            self.revision,
            headers_only=headers_only,
            config_from=self.config_from,
            transformer=self.transformer,
        )
        if self.preset is not None:
            checkpoint = self.preset.with_own_pipeline(checkpoint)
        saved_as = checkpoint.pipeline_class
        checkpoint = for_task(checkpoint, images, self.inputs.controlnet, headers_only=headers_only)
        parallel.check_classes(
            {name: stored.model_class for name, stored in checkpoint.models.items()}, self._options()
        )
        # A pipeline that was saved to take an --image keeps its own idea of the size.
        follows = checkpoint.pipeline_class is not saved_as or "mask" in images or "control_image" in images
        preset_flags = self.preset.flags if self.preset else {}
        return checkpoint, Call(checkpoint.pipeline_class, self.flags | images, preset_flags, follows_image=follows)

    def _options(self) -> Options:
        options = Options.from_keywords(self.options)
        return options if self.offload is None else replace(options, memory=MemoryLimit(by_hand=self.offload))

    def _adjust(self, pipe: Any) -> None:
        from hotblocks.cli.schedulers import build_scheduler, set_scheduler

        if self.preset is not None and self.preset.scheduler is not None:
            pipe.scheduler = build_scheduler(self.preset.scheduler)
        if self.scheduler is not None:
            set_scheduler(pipe, self.scheduler)
        vae = getattr(pipe, "vae", None)
        for mode in self.vae_modes:
            if not hasattr(vae, f"use_{mode}"):
                raise HotblocksError(f"{type(pipe).__name__} has no VAE that can do {mode}. Leave --vae-{mode} out.")
            getattr(vae, f"enable_{mode}")()

    def _say_what_was_chosen(self, pipe: Any, plan: Plan | None, display: Display) -> None:
        for note in hotblocks.report(pipe).notes:
            if not display.has_said(note):  # `tune` may load more than once
                display.say(note)
        if plan is not None and plan.streams:
            peak = f"Streaming weights, with at most {format_size(plan.weight_bytes)} on {plan.device}."
            display.say(" ".join([peak, *self.equivalence_lines(plan), "--dry-run prints the plan."]))

    def _warn_of_idle_offload_flags(self, checkpoint: Checkpoint, display: Display) -> None:
        for notice in self.offload.idle_flags(checkpoint.models) if self.offload else ():
            display.warn(notice)


def _picture(call: Call) -> Picture:
    from hotblocks.memory.activations import Picture

    given = dict(zip(("width", "height"), call.image_size or (), strict=False)) | call.given
    return Picture(**{name: given.get(name) for name in ("height", "width", "frames", "batch")})
