"""Checking what the search found on seeds that it has not seen, and stepping back if it does not hold."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from hotblocks.errors import HotblocksError
from hotblocks.tuning.search import SettingSearch
from hotblocks.tuning.trials import EXACT, Make, SeededPrompt, Trial

MOST_ATTEMPTS = 3
_LEAST_SPEEDUP = 1.05  # Less may be noise, and is not worth a loss.
_TRIALS_AFTER_A_MISS = 2
_STEP_BACK_FROM_FAILURE = 3  # in dB


@dataclass
class Confirmation:
    """The trials on fresh seeds, and the fastest of them that kept the quality."""

    chosen: Trial | None = None  # as measured on fresh seeds
    confirmations: list[Trial] = field(default_factory=list)


def confirm(
    search: SettingSearch,
    bar: float,
    make: Make,
    fresh_cases: Callable[[], list[SeededPrompt]],
    say: Callable[[str], None],
    beside: Sequence[Trial] = (),
) -> Confirmation:
    """Measure the search's best on fresh seeds. The trials in `beside` are measured along with it, to compare."""
    verdict, search_bar = Confirmation(), bar
    not_faster: set[tuple[str | None, bool]] = set()  # kinds whose best gained nothing
    for attempt in range(MOST_ATTEMPTS):
        candidate = search.best(search_bar, lambda trial: _kind(trial) not in not_faster)
        if candidate is None:
            break
        say(f"Confirming {candidate.setting} on fresh seeds, in turns with the exact run.")
        others = [trial for trial in beside if attempt == 0 and trial is not candidate and not trial.failure]
        checks = _side_by_side(make, [candidate, *others], fresh_cases())
        verdict.confirmations += checks
        for check in checks:
            say(f"On fresh seeds, {check.setting}: {check.summary()}")
        check = checks[0]
        if check.psnr >= bar and check.speedup >= _LEAST_SPEEDUP:
            break
        if check.psnr >= bar:
            not_faster.add(_kind(candidate))
        elif attempt + 1 < MOST_ATTEMPTS:
            # The search's pictures flattered it by this much, so ask that much more of them.
            shortfall = _STEP_BACK_FROM_FAILURE if check.failure else bar - check.psnr
            search_bar = math.nextafter(candidate.psnr + shortfall, math.inf)
            if search_bar == math.inf:
                break
            say(f"That misses {bar:g} dB, so stepping back.")
            search.refine(search_bar, _TRIALS_AFTER_A_MISS, candidate.setting.quantize)
    sound = [check for check in verdict.confirmations if check.psnr >= bar and check.speedup >= _LEAST_SPEEDUP]
    verdict.chosen = max(sound, key=lambda check: check.speedup, default=None)
    return verdict


def _kind(trial: Trial) -> tuple[str | None, bool]:
    return trial.setting.quantize, trial.setting.step_cache is None


def _side_by_side(make: Make, trials: list[Trial], cases: list[SeededPrompt]) -> list[Trial]:
    """Measure trials in turns with the exact run. The order alternates, which cancels a drift in speed."""
    checks = [Trial(trial.series, trial.setting) for trial in trials]
    for turn, case in enumerate(cases):
        if not (sound := {check.setting: check for check in checks if not check.failure}):
            break
        made = {}
        for setting in [EXACT, *sound][:: -1 if turn % 2 else 1]:
            try:
                made[setting] = make(setting, case)
            except HotblocksError as error:
                if setting == EXACT:
                    raise
                sound.pop(setting).failure = str(error)
        for setting, check in sound.items():
            check.add(case, made[EXACT], made[setting], keep_worst=True)
    return checks
