"""A loaded `generate` command at work: one picture, or one for each of --prompts, on one rank or several."""

from __future__ import annotations

import os
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from importlib.metadata import version
from statistics import fmean
from typing import TYPE_CHECKING, Any

from hotblocks import api
from hotblocks.cli.job import DEFAULT_FPS, Job
from hotblocks.cli.outputs import Destination, write_file
from hotblocks.cli.prompt_files import ID_KEY, PromptFiles, recipe_of
from hotblocks.errors import HotblocksError, first_line

if TYPE_CHECKING:
    import numpy as np

    from hotblocks.cli.call import Call
    from hotblocks.cli.lora import Lora, LoraChoice
    from hotblocks.cli.progress import Display
    from hotblocks.cli.prompts import Prompt
    from hotblocks.cli.ranks import Team
    from hotblocks.loading import Checkpoint


@dataclass(frozen=True)
class Run:
    job: Job
    checkpoint: Checkpoint
    pipe: Any
    call: Call
    lora: Lora | None
    loras: list[LoraChoice]
    load_seconds: float
    display: Display

    def one(self, destination: Destination | None, team: Team) -> dict[str, Any]:
        results, settings, seconds = self._make(self._seed(team))
        return {
            "format_version": 1,
            "files": [str(path) for path in destination.write(results, settings)] if destination else [],
            "settings": settings,
            "seconds": {"load": self.load_seconds, "generate": fmean(seconds[self.job.warmup :]), "calls": seconds},
            **self._accounts(team),
        }

    def each(self, prompts: list[Prompt], destination: Destination | None, team: Team) -> dict[str, Any]:
        """A prompt's picture depends on neither its place in the file nor the rank that makes it."""
        seed, recipe, started = self._seed(team), team.share(recipe_of(self))[0], time.perf_counter()
        batch, suffix = self.call.value("batch") or 1, ".mp4" if self.call.makes_video else ".png"
        files: dict[Prompt, PromptFiles] = {}
        if destination:
            files = {prompt: PromptFiles.named(prompt, recipe, destination.path, batch, suffix) for prompt in prompts}
        overwrite = destination is None or destination.overwrite
        # Machines need not share a disk, so a prompt is done if any of them has it.
        done = set().union(*team.share([] if overwrite else [p.line for p in prompts if not files[p].missing()]))
        todo = [prompt for prompt in prompts if prompt.line not in done]
        step = team.size if team.parallel == "data" else 1
        for place in range(team.rank % step, len(todo), step):
            prompt = todo[place]
            self.display.say(f"Prompt {place + 1} of {len(todo)}, from line {prompt.line}.")
            self.call.given["prompt"] = prompt.text
            try:
                results, settings, _ = self._make((seed + prompt.repeats) % 2**64)
            except HotblocksError as error:
                raise HotblocksError(f"At line {prompt.line} of --prompts: {error}") from error
            if destination:
                _write(files[prompt], results, settings, overwrite=overwrite)
        accounts = self._accounts(team)
        rows = [
            {"line": p.line, "prompt": p.text, "files": list(map(str, own.paths)), "skipped": p.line in done}
            for p, own in files.items()
        ]
        return {
            "format_version": 1,
            "files": [str(path) for own in files.values() for path in own.paths],
            "prompts": rows,
            "seed": seed,
            "seconds": {"load": self.load_seconds, "generate": time.perf_counter() - started},
            **accounts,
        }

    def conditions(self) -> dict[str, Any]:
        """What a tuned setting's quality depends on."""
        name, scheduler = self.checkpoint.name, getattr(self.pipe, "scheduler", None)
        flags = ("steps", "height", "width", "frames", "guidance_scale", "true_cfg_scale", "strength")
        loras = [lora.to_dict()["file"] for lora in (self.lora, *self.loras) if lora]
        return {
            "model": os.path.realpath(name) if os.path.exists(name) else name,
            "pipeline": self.call.name,
            "scheduler": None if scheduler is None else type(scheduler).__name__,
            **{flag: self.call.value(flag) for flag in flags},
            "loras": [os.path.basename(file) for file in loras],
            "controlnets": [os.path.basename(source.rstrip("/")) for source in self.job.inputs.controlnet],
            "dtype": api.report(self.pipe).dtype,
        }

    def _seed(self, team: Team) -> int:
        return team.share(self.call.given.get("seed", secrets.randbelow(2**32)))[0]

    def _make(self, seed: int) -> tuple[np.ndarray, dict[str, Any], list[float]]:
        seconds = []
        for _ in range(self.job.warmup + self.job.repeat):
            started = time.perf_counter()
            with self.display.denoising(self.pipe), self._explaining_unsplit_input():
                results = self.call.run(self.pipe, seed)
            seconds.append(time.perf_counter() - started)
        report, settings = api.report(self.pipe), self._settings(results.shape)
        settings |= {"seed": seed, "device": report.device, "dtype": report.dtype}
        settings |= {"lora": self.lora and self.lora.to_dict(), "loras": [choice.to_dict() for choice in self.loras]}
        for name in ("height", "width", "frames", "batch"):
            if (asked := self.call.given.get(name)) not in (None, settings[name]):
                self.display.warn(f"{self.call.name} changed --{name} {asked} to {settings[name]}.")
        return results, settings, seconds

    @contextmanager
    def _explaining_unsplit_input(self) -> Iterator[None]:
        """A plan may suit one task: LTX's does not split the timestep that image-to-video gives each token."""
        try:
            yield
        except RuntimeError as error:
            if self.job.options.get("parallel") != "context" or "must match the size of tensor" not in str(error):
                raise
            raise HotblocksError(
                f"diffusers' context-parallel plan does not fit what {self.call.name} gives the model "
                f"({first_line(error)}). Use --parallel data."
            ) from error

    def _accounts(self, team: Team) -> dict[str, Any]:
        """It waits for the other ranks, and passes on the warnings that only they had."""
        plan, report = api.plan_of(self.pipe), api.report(self.pipe)
        accounts = {"memory": plan and self.job.equivalent_memory(plan), "plan": plan and plan.to_dict()}
        if team.size == 1:
            return {**accounts, "report": report}
        shared = team.share([self.display.warnings, report.to_dict()])
        for rank, (warnings, _) in enumerate(shared):
            for warning in warnings:
                if not any(warning in earlier for earlier, _ in shared[:rank]):
                    self.display.warn(f"rank {rank}: {warning}" if rank else warning)
        return {**accounts, "report": report, "ranks": [own for _, own in shared]}

    def _settings(self, shape: tuple[int, ...]) -> dict[str, Any]:
        """What it takes to make the same picture again, with the pipeline's defaults written out."""
        job, checkpoint, pipe, call = self.job, self.checkpoint, self.pipe, self.call
        scheduler = getattr(pipe, "scheduler", None)
        return {
            "format_version": 1,
            "model": checkpoint.name,
            "revision": checkpoint.commit,
            "preset": job.preset and job.preset.name,
            "pipeline": call.name,
            "scheduler": None if scheduler is None else type(scheduler).__name__,
            **{
                name: call.value(name)
                for name in ("prompt", "negative_prompt", "steps", "guidance_scale", "true_cfg_scale")
            },
            **asdict(job.inputs),
            "strength": strength if isinstance(strength := call.value("strength"), float | int) else None,
            "config_from": checkpoint.config_from,
            "transformer_path": job.transformer,
            "batch": shape[0],
            "height": shape[-3],
            "width": shape[-2],
            "frames": shape[1] if call.makes_video else None,
            "fps": call.given.get("fps", DEFAULT_FPS) if call.makes_video else None,
            "vae": [
                mode for mode in ("tiling", "slicing") if getattr(getattr(pipe, "vae", None), f"use_{mode}", False)
            ],
            "step_cache": job.options.get("step_cache"),
            "quantize": job.options.get("quantize"),
            "options": job.options,
            "offload": job.offload and job.offload.given,
            "versions": {package: version(package) for package in ("hotblocks", "diffusers", "torch")},
        }


def _write(files: PromptFiles, results: np.ndarray, settings: dict[str, Any], *, overwrite: bool) -> None:
    if len(results) != len(files.paths):
        raise HotblocksError(f"The pipeline made {len(results)} results of one prompt. Use --prompt for each.")
    missing = files.paths if overwrite else files.missing()
    for index, (path, pixels) in enumerate(zip(files.paths, results, strict=True)):
        if path in missing:
            write_file(path, pixels, {**settings, "index": index, ID_KEY: files.id}, overwrite=True)
