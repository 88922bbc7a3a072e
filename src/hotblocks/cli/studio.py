"""One job's pictures under any setting that `tune` asks for, timed without loading or compiling."""

from __future__ import annotations

import gc
import math
from contextlib import ExitStack, suppress
from dataclasses import replace
from time import perf_counter
from typing import TYPE_CHECKING

from hotblocks.errors import HotblocksError, is_out_of_memory
from hotblocks.step_cache_settings import StepCacheSettings
from hotblocks.tuning.trials import Made, Setting, Shot, skipping_at_once

if TYPE_CHECKING:
    import numpy as np

    from hotblocks.cli.job import Job
    from hotblocks.cli.progress import Display
    from hotblocks.cli.run import Run

_WARMING_STEPS = 3
_MOST_CALLS = 3  # for one timing: the first may compile, and the second capture CUDA graphs


class Studio(ExitStack):
    """It holds one pipeline at a time. Quantising cannot be undone, so a change of that loads it again."""

    def __init__(self, exact: Job, display: Display) -> None:
        super().__init__()
        self._exact, self._display = exact, display
        self._run: Run | None = None
        self._step_cache: str | None = None
        self._warmed: set[bool] = set()  # with the step cache, and without
        self.steps: int | None = self.run.call.value("steps")

    @property
    def run(self) -> Run:
        return self._run or self._load(None)

    def least_steps(self) -> int | None:
        """The fewest to try, or None where fewer are no choice: a preset's LoRA is made for its count."""
        preset, strength = self._exact.preset, self.run.call.value("strength")
        if not self.steps or (preset and preset.lora):
            return None
        return math.ceil(2 / strength) if isinstance(strength, float) and strength > 0 else 2

    def has_unet(self) -> bool:
        from hotblocks.model.components import components_of
        from hotblocks.step_cache.deep_layers import deep_layers

        return any(map(deep_layers, components_of(self.run.pipe).values()))

    def make(self, setting: Setting, shot: Shot) -> Made:
        from hotblocks import api

        if self._run is None or self._run.job.options.get("quantize") != setting.quantize:
            self._load(setting.quantize)
        self._warm(setting.step_cache, shot)
        self._set_step_cache(setting.step_cache)
        for _ in range(_MOST_CALLS):
            before, started = self._graphs_prepared(), perf_counter()
            pixels = self._call(shot, setting.steps or self.steps)
            seconds = perf_counter() - started
            if self._graphs_prepared() == before:
                break
        else:
            self._display.warn("Each call prepares new graphs, so the times include that.")
        records = api.report(self.run.pipe).step_cache.values()
        computed, skipped = (sum(record[name] for record in records) for name in ("computed", "skipped"))
        share = computed / (computed + skipped) if skipped else 1.0
        return Made(pixels, seconds, share * (setting.steps / self.steps if setting.steps and self.steps else 1))

    def _load(self, quantize: str | None) -> Run:
        self._run, self._step_cache, self._warmed = None, None, set()
        self.close()
        gc.collect()  # the next load plans by the memory that is free
        job = replace(self._exact, options=self._exact.options | ({"quantize": quantize} if quantize else {}))
        self._run = self.enter_context(job.loaded(None, self._display))
        return self._run

    def _warm(self, step_cache: str | None, shot: Shot) -> None:
        """A few steps build the graphs, which is cheaper than making a whole picture twice."""
        if bool(step_cache) in self._warmed or not self.steps:
            return
        self._set_step_cache(step_cache and str(skipping_at_once(StepCacheSettings.parse(step_cache))))
        self._warmed.add(bool(step_cache))
        with suppress(HotblocksError):  # Some schedulers need more steps. The real call shows any other fault.
            self._call(shot, min(max(_WARMING_STEPS, 2 * (self.least_steps() or 0) - 1), self.steps))

    def _set_step_cache(self, step_cache: str | None) -> None:
        from hotblocks import api

        if step_cache == self._step_cache:
            return
        job, plan = self.run.job, api.plan_of(self.run.pipe)
        # As it was loaded. Planning anew by what is free now could stream one trial and not another.
        options = {name: value for name, value in job.options.items() if name not in ("device", "dtype")}
        options["memory"] = job.offload or (plan and plan.budget)
        api.optimize(self.run.pipe, **options, step_cache=step_cache)
        self._step_cache = step_cache

    def _call(self, shot: Shot, steps: int | None) -> np.ndarray:
        run = self.run
        run.call.given |= {name: value for name, value in (("prompt", shot.prompt), ("steps", steps)) if value}
        try:
            with self._display.denoising(run.pipe, is_one_of_many=True):
                return run.call.run(run.pipe, shot.seed)
        except Exception as error:
            if self._step_cache and is_out_of_memory(error):  # The exact run fitted, so it is only this trial's loss.
                raise HotblocksError("It ran out of memory. A smaller --memory leaves more for the cache.") from None
            raise
        finally:
            if self.steps:
                run.call.given["steps"] = self.steps

    def _graphs_prepared(self) -> int:
        from hotblocks import api

        report = api.report(self.run.pipe)
        return report.compiles + report.cache_hits + report.cuda_graphs.get("captures", 0)
