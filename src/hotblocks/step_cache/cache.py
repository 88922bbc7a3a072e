"""One denoiser's step cache: what it remembers of each guidance branch, and when it skips."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from hotblocks.model.chain import chain_of
from hotblocks.model.wrappers import unwrap
from hotblocks.runtime.state import ComponentState
from hotblocks.step_cache import flags
from hotblocks.step_cache.clock import Clock
from hotblocks.step_cache.flags import Flag
from hotblocks.step_cache.readings import AttributeReader, Reading, differ
from hotblocks.step_cache_settings import StepCacheSettings

# Guidance needs three or four. A pipeline that calls its model for each tile of a panorama would have hundreds.
MOST_BRANCHES = 16
COMPUTED, SKIPPED = "#", "."
# A change of this share in one step is taken for a ControlNet that starts or stops. A bare model has no other sign.
_CONTROL_JUMP = 0.2


@dataclass(frozen=True)
class Policy:
    """The settings, with nothing left open."""

    threshold: float
    warmup_steps: int
    order: int
    max_in_a_row: int | None = None
    max_skipped: int | None = None
    first_blocks: int = 1
    last_blocks: int = 0


@dataclass(frozen=True)
class Conditions:
    """What a call is given, apart from its latents and timestep. Nothing is extrapolated across a jump in these."""

    shapes: list[Any]  # of the model's arguments
    arguments: Reading  # those that stay put, such as the prompt and the scales
    control: Tensor | None  # the sizes of what ControlNets and adapters add
    control_arguments: Reading = field(default_factory=list)  # of the ControlNets' latest calls
    is_control_still: Flag = False  # as a T2I adapter's is, unless it is scaled

    def jump_from(self, earlier: Conditions) -> Flag:
        if self.shapes != earlier.shapes:
            return True
        return flags.either(
            self._control_jumps(earlier),
            differ(self.arguments, earlier.arguments),
            differ(self.control_arguments, earlier.control_arguments),
        )

    def has_control_of(self, earlier: Conditions) -> Flag:
        now, then = self.control, earlier.control
        if now is None or then is None or (now.shape, now.device) != (then.shape, then.device):
            return False
        return flags.flag((now == then).all())

    def _control_jumps(self, earlier: Conditions) -> Flag:
        now, then = self.control, earlier.control
        if now is None or then is None or now.shape != then.shape:
            return now is not then
        change = (now.sum() - then.sum()).abs()
        is_slight = change.isfinite() & (change <= _CONTROL_JUMP * torch.maximum(now.sum(), then.sum()))
        starts_to_move = flags.both(earlier.is_control_still, flags.flag((now != then).any()))
        return flags.either(flags.flag(~is_slight), starts_to_move)


@dataclass
class Branch:
    """What the cache remembers of one guidance branch, such as the prompt's or the negative prompt's."""

    conditions: Conditions  # at its last step
    probe: Any = None  # what the change is measured against
    memory: Any = None  # what skipped results are made from
    computed: int = 0
    in_a_row: int = 0
    attributes: Reading = field(default_factory=list)  # the model's, as its last step left them
    is_exposed: Flag = False  # whether the model's attributes have been changed between calls since then
    doubt: Flag = False  # whether there was a jump at some step since the device was last asked


@dataclass
class PictureState:
    """What the cache remembers of one picture: its clock, its branches, and which calls were skipped."""

    clock: Clock
    branches: dict[int, Branch] = field(default_factory=dict)
    patterns: dict[int, str] = field(default_factory=dict)  # a mark for each call of each branch
    uncached: int = 0  # calls in none of those
    steps_away: int = 0  # begun by the pipeline's other denoisers since this one's last
    control_arguments: Reading = field(default_factory=list)
    attributes: AttributeReader | None = None
    left: Reading | None = None  # those, as the latest call left them

    def release(self) -> None:
        self.branches.clear()
        self.control_arguments, self.attributes, self.left = [], None, None


class CachedCall:
    """One call of the denoiser under the cache, and the decision whether it skips."""

    def __init__(self, cache: StepCache, branch: Branch, step: int, may_skip: bool) -> None:
        self.cache, self.branch, self.may_skip = cache, branch, may_skip
        self.time: float = step  # against which to extrapolate
        self.skips = False
        self.block_pass: Any = None  # its way through the blocks that may be skipped

    def read(self, *numbers: Tensor) -> list[float] | None:
        """Reads numbers from the device, in the call's one wait. After a jump: None, and the branch starts afresh."""
        has_jumped, *values = flags.read(self.branch.doubt, *numbers)
        self.branch.doubt = False
        if has_jumped:
            self.branch, self.may_skip = Branch(self.branch.conditions), False
        return None if has_jumped else values

    def decide(self, measures: Sequence[float] | None) -> None:
        """Sets `skips`. `measures` are the change since the last computed step and the size that it is relative to."""
        numbers = [0.0, *measures] if measures and self.may_skip else [1.0, 0.0, 0.0]
        objections, change, size = self.cache.total(numbers)
        self.skips = not objections and change < self.cache.policy.threshold * size


class _PerThread(threading.local):
    """The picture and the call that this thread is at."""

    picture: PictureState | None = None
    cached: CachedCall | None = None


class StepCache:
    """Sorts a denoiser's calls into pictures and branches, notices jumps, and runs an unsound skip again in full."""

    def __init__(self, state: ComponentState, settings: StepCacheSettings, policy: Policy) -> None:
        self.state, self.settings, self.policy = state, settings, policy
        self.current = _PerThread()
        self.latest: PictureState | None = None
        self.is_off = policy.threshold == 0

    def __reduce__(self) -> tuple[Any, ...]:
        return StepCache, (self.state, self.settings, self.policy)

    @property
    def pipeline(self) -> Any:
        return self.state.runtime and self.state.runtime.pipeline

    def run(
        self,
        call: Callable[[CachedCall | None], Any],
        times: list[Any],
        conditions: Conditions,
        models: list[nn.Module],
    ) -> Any:
        """Runs one call. `call` runs the model, and returns whether what it skipped is sound, with the result.

        `models` are that one and its ControlNets.
        """
        pipeline = self.pipeline
        scheduler = getattr(pipeline, "scheduler", None)
        picture = self.current.picture
        if picture is None or not picture.clock.advance(scheduler, times):
            picture = self.current.picture = self.latest = PictureState(Clock(scheduler, times))
        for each in picture.branches.values():
            each.doubt = flags.either(each.doubt, picture.clock.doubt)
        if (index := picture.clock.branch) == 0:
            picture.steps_away = 0
            self._release_idle(pipeline)
        if index == MOST_BRANCHES:
            self.state.notify(f"The step cache leaves all but the first {MOST_BRANCHES} calls of a step alone.")
        if self.is_off or index >= MOST_BRANCHES:
            picture.uncached += 1
            return call(None)[1]
        # Taken out for the length of the call, so that one which is interrupted leaves nothing half written.
        branch, pattern = picture.branches.pop(index, None), picture.patterns.get(index, "")
        # One call of a ControlNet may serve several branches.
        picture.control_arguments = conditions.control_arguments or picture.control_arguments
        is_still = branch is not None and conditions.has_control_of(branch.conditions)
        conditions = replace(conditions, control_arguments=picture.control_arguments, is_control_still=is_still)
        attributes = picture.attributes = picture.attributes or AttributeReader(models)
        found = attributes.read()
        is_touched = picture.left is not None and differ(found, picture.left)  # What a model writes is no setting.
        for each in filter(None, (branch, *picture.branches.values())):
            each.is_exposed = flags.either(each.is_exposed, is_touched)
        if branch is not None:
            # A pipeline may set a scale for one branch, and set it back for the next.
            is_edited = branch.is_exposed is not False and differ(found, branch.attributes)
            is_edited = flags.both(branch.is_exposed, is_edited)
            branch.doubt = flags.either(branch.doubt, is_edited, conditions.jump_from(branch.conditions))
        if branch is None or branch.doubt is True:
            branch = Branch(conditions)
        branch.conditions = conditions
        cached = CachedCall(self, branch, picture.clock.step, self._allows_skipping(branch, pattern))
        is_sound, result = call(cached)
        if cached.skips and self.total([float(not is_sound)])[0]:
            cached = CachedCall(self, Branch(conditions), picture.clock.step, may_skip=False)
            result = call(cached)[1]
        branch = cached.branch
        branch.computed += not cached.skips
        branch.in_a_row = branch.in_a_row + 1 if cached.skips else 0
        picture.patterns[index] = pattern + (SKIPPED if cached.skips else COMPUTED)
        picture.left = branch.attributes = attributes.read()
        branch.is_exposed = False
        if not (self.is_off or picture.clock.is_last_step(scheduler)):  # Decoding needs the memory next.
            picture.branches[index] = branch
        elif not picture.branches:
            picture.release()
        return result

    def total(self, numbers: list[float]) -> list[float]:
        """Sums numbers over the ranks that share this picture. One that decided otherwise would stall the rest."""
        return self.state.sum_over_ranks(numbers) if self.state.sum_over_ranks else numbers

    def turn_off(self, reason: str) -> None:
        self.is_off = True
        if self.current.picture:
            self.current.picture.release()
        self.state.notify(f"The step cache is off for {self.state.name}: {reason}.")

    def record(self) -> dict[str, Any]:
        patterns = list(self.latest.patterns.values()) if self.latest else []
        marks, uncached = "".join(patterns), self.latest.uncached if self.latest else 0
        counts = {"computed": marks.count(COMPUTED) + uncached, "skipped": marks.count(SKIPPED)}
        return {"settings": str(self.settings), **counts, "pattern": patterns}

    def _release_idle(self, pipeline: Any) -> None:
        """Frees the memory of a denoiser that has handed over, as Wan 2.2's first does before the last step."""
        models = [each for each in getattr(pipeline, "__dict__", {}).values() if isinstance(each, nn.Module)]
        caches = {cache_of(unwrap(model)) for model in models} - {None, self}
        for picture in [cache.current.picture for cache in caches if cache and cache.current.picture]:
            picture.steps_away += 1
            if picture.steps_away > len(caches):
                picture.release()

    def _allows_skipping(self, branch: Branch, pattern: str) -> bool:
        policy = self.policy
        return (
            branch.computed >= policy.warmup_steps
            and (policy.max_in_a_row is None or branch.in_a_row < policy.max_in_a_row)
            and (policy.max_skipped is None or pattern.count(SKIPPED) < policy.max_skipped)
        )


def cache_of(model: nn.Module) -> StepCache | None:
    return getattr(chain.step, "cache", None) if (chain := chain_of(model)) else None


def l1_norms(*tensors: Tensor) -> list[Tensor]:
    wide = torch.promote_types(tensors[0].dtype, torch.float32)
    return [torch.linalg.vector_norm(tensor, 1, dtype=wide) for tensor in tensors]
