"""The search and its confirmation, on a made-up model whose best settings are known."""

import json
import math
from itertools import count

import numpy as np
import pytest

from hotblocks.errors import HotblocksError
from hotblocks.step_cache_settings import StepCacheSettings
from hotblocks.tuning.confirming import confirm
from hotblocks.tuning.quality import Quality, spell, squared_errors
from hotblocks.tuning.search import SearchSpace, SettingSearch
from hotblocks.tuning.trials import EXACT, SeededPrompt, Setting, TimedBatch, Trial

STEPS, PIXELS = 50, 100_000


def picture(psnr):
    """Against black, it has about this PSNR."""
    pixels = np.zeros(PIXELS, np.uint8)
    pixels[: round(PIXELS * min(255**2 / 10 ** (psnr / 10) / 100**2, 1))] = 100
    return pixels.reshape(1, 100, -1, 1)


class Model:
    """A threshold of 0.25 gives 40 dB at order 1, and each doubling costs 10 dB."""

    def __init__(self, *, order_2=0, bare=0, fresh=0, fewer=-12, skipped_cost=0.1, nan_above=math.inf, int8_cost=1.0):
        vars(self).update(locals())
        self.calls = []

    def __call__(self, setting, case):
        self.calls.append((setting, case.seed))
        psnr, computed, rest = math.inf, 1.0, 0.0
        if setting.steps:
            computed = setting.steps / STEPS
            psnr = 60 + self.fewer + 10 * math.log2(computed)
        elif setting.step_cache:
            cache = StepCacheSettings.parse(setting.step_cache)
            threshold, loss = {"fast": 0.1, "faster": 0.2}.get(cache.threshold, cache.threshold), 0
            if cache.max_in_a_row:
                threshold, loss = cache.max_in_a_row / 10, 4
            elif threshold > self.nan_above:
                raise HotblocksError("The result holds NaNs.")
            computed = 1 / (1 + 10 * threshold)
            rest = (1 - computed) * self.skipped_cost * (cache.last_blocks != 0)
            loss -= self.bare * (cache.last_blocks == 0)
            psnr = 40 - 10 * math.log2(threshold / 0.25) + self.order_2 * (cache.order == 2) - loss
        seconds = (computed + rest) * (self.int8_cost if setting.quantize else 1)
        psnr = min(psnr, 50) if setting.quantize else psnr
        return TimedBatch(picture(psnr + self.fresh * (case.seed > 0)), seconds, computed)


def tune(model, bar, trials=14, **scope):
    seeds, said = count(1), []
    search = SettingSearch(model, [SeededPrompt(None, 0)], SearchSpace(trials, STEPS, 2, **scope), said.append)
    search.explore(bar)
    searched = len(search.trials)
    verdict = confirm(search, bar, model, lambda: [SeededPrompt(None, next(seeds)) for _ in range(2)], said.append)
    assert searched <= trials + ("step_cache" in scope) + 3 * ("quantize" in scope)
    return search, verdict


def cache_of(verdict):
    return StepCacheSettings.parse(verdict.chosen.setting.step_cache)


def test_psnr_is_of_the_mean_error_and_survives_identical_pictures():
    exact = np.zeros((3, 4, 4, 3), np.uint8)
    other = exact + np.array([0, 1, 255], np.uint8).reshape(3, 1, 1, 1)
    assert squared_errors(exact, other) == squared_errors(other, exact) == [0, 1, 255**2]
    assert Quality((0, 2)).psnr == pytest.approx(48.1308, abs=1e-4)
    assert Quality((0, 1, 255**2)).worst_psnr == 0
    assert (spell(39.99), spell(math.inf)) == ("39.9 dB", "identical")
    trial = Trial("threshold", Setting("0.1"))
    trial.add(SeededPrompt(None, 0), TimedBatch(exact, 2, 1), TimedBatch(exact, 1, 1))
    written = json.loads(json.dumps(trial.to_dict(), allow_nan=False))
    assert (written["psnr"], written["mse"], written["speedup"]) == (None, 0, 2)


@pytest.mark.parametrize("bar", [25, 35, 40, 45, 55])
def test_it_ends_within_a_decibel_and_a_half_of_the_bar(bar):
    search, verdict = tune(Model(), bar)
    assert bar <= verdict.chosen.psnr < bar + 1.5
    assert {trial.series for trial in search.trials} == {"preset", "threshold", "interval", "fewer steps"}


@pytest.mark.parametrize("is_unet", [False, True])
@pytest.mark.parametrize("trials", range(6, 14))
def test_any_budget_is_kept_and_has_every_series(trials, is_unet):
    search, verdict = tune(Model(), 40, trials, is_unet=is_unet)
    assert len({trial.series for trial in search.trials}) == 4
    assert verdict.chosen.psnr >= 40


@pytest.mark.parametrize(("gain", "order"), [(4, 2), (-4, 1)])
def test_it_takes_the_better_order(gain, order):
    assert cache_of(tune(Model(order_2=gain), 40)[1]).order == order


@pytest.mark.parametrize(("gain", "is_unet", "last_blocks"), [(-1, True, 0), (-9, True, None), (-1, False, None)])
def test_a_unet_skips_its_outer_layers_too_where_that_costs_little(gain, is_unet, last_blocks):
    assert cache_of(tune(Model(bare=gain), 40, is_unet=is_unet)[1]).last_blocks == last_blocks


def test_fewer_steps_win_where_they_are_faster():
    assert tune(Model(fewer=3), 40)[1].chosen.setting.steps < 14


def test_a_setting_that_was_given_is_tried_and_its_other_parts_are_kept():
    search, verdict = tune(Model(order_2=-1), 40, step_cache="0.05,warmup_steps=7,order=2")
    assert search.trials[0].setting == Setting("0.05,warmup_steps=7,order=2")
    assert (cache_of(verdict).warmup_steps, cache_of(verdict).order) == (7, 2)


def test_confirming_uses_new_seeds_in_alternating_order():
    model = Model()
    tuned = tune(model, 40)[1].chosen.setting
    assert model.calls[-4:] == [(EXACT, 1), (tuned, 1), (tuned, 2), (EXACT, 2)]
    assert {seed for _, seed in model.calls[:-4]} == {0}


def test_a_miss_steps_back_and_is_confirmed_on_other_seeds_again():
    _, verdict = tune(Model(fresh=-3), 40)
    missed, kept = verdict.confirmations
    assert missed.psnr < 40 <= kept.psnr < 42
    assert kept is verdict.chosen
    assert not set(missed.cases) & set(kept.cases)


@pytest.mark.parametrize("model", [Model(fresh=-200), Model(skipped_cost=1.2, fewer=-40)], ids=["poor", "slow"])
def test_nothing_is_chosen_unless_it_holds_and_is_faster(model):
    _, verdict = tune(model, 40)
    assert verdict.confirmations
    assert verdict.chosen is None


def test_a_trial_that_fails_counts_as_a_miss():
    search, verdict = tune(Model(nan_above=0.21), 30)
    assert any("NaNs" in (trial.failure or "") for trial in search.trials)
    assert verdict.chosen.psnr >= 30


@pytest.mark.parametrize(("cost", "kept"), [(0.5, "int8"), (1.5, None)])
def test_quantising_is_kept_only_if_it_is_faster(cost, kept):
    chosen = tune(Model(int8_cost=cost), 40, quantize="int8")[1].chosen.setting
    assert (chosen.quantize, bool(chosen.step_cache)) == (kept, True)


def test_a_lucky_timing_does_not_beat_less_work():
    model = Model()

    def drifting(setting, case):
        made = model(setting, case)
        return TimedBatch(made.pixels, made.seconds / (5 if setting.step_cache == "fast" else 1), made.computed)

    assert cache_of(tune(drifting, 40)[1]).threshold != "fast"
