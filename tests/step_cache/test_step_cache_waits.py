"""The step cache as it runs on a GPU, where it puts off reading values. Here CPU tensors are taken for a GPU's."""

import sys
from io import StringIO
from types import SimpleNamespace

import diffusers
import pytest
import tiny_pipelines
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from test_step_cache import EDITS, EVERY_OTHER, Denoiser, Scaled, X, cached, pattern, picture
from torch import Tensor
from torch.overrides import TorchFunctionMode
from toy_models import assert_matches

import hotblocks
from hotblocks.step_cache import flags

pytestmark = [pytest.mark.usefixtures("no_grad"), pytest.mark.filterwarnings("error::hotblocks.HotblocksWarning")]


def take_for_far(patch):
    patch.setattr(flags, "is_far", lambda value: isinstance(value, Tensor))


class Reads(TorchFunctionMode):
    """Counts those that hotblocks makes in each call of a model."""

    def __init__(self, model):
        super().__init__()
        self._log = log = StringIO()  # The cache would take a list that a hook adds to for a setting.
        model.register_forward_pre_hook(lambda *_: print("|", end="", file=log))

    @property
    def counts(self):
        return list(map(len, self._log.getvalue().split("|")[1:]))

    def __torch_function__(self, function, types, args=(), kwargs=None):
        is_read = function.__name__ in ("tolist", "item", "__bool__", "__float__", "__int__", "equal", "numpy")
        if is_read and sys._getframe(1).f_globals["__name__"].startswith("hotblocks"):
            self._log.write("r")
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("name", "last_blocks", "expected"),
    [
        ("flux", 0, [0, 0, 2, 0, 2, 0]),  # A skipped step decides, and then looks for NaNs.
        ("sd", 0, [0, 1, 1, 1, 1, 1]),
        ("sd", 1, [0, 1, 2, 1, 2, 1]),
        pytest.param("wan", 0, [0, 1, 0, 0, 2, 2, 0, 0, 2, 2, 0, 0], marks=pytest.mark.slow),
    ],
)
def test_the_same_picture_comes_of_few_reads(monkeypatch, name, last_blocks, expected):
    pipe = tiny_pipelines.build(name)
    if name == "sd":
        pipe.scheduler = diffusers.DDIMScheduler.from_config(pipe.scheduler.config)
    near = picture(
        name, hotblocks.optimize(pipe, compile=False, step_cache={**EVERY_OTHER, "last_blocks": last_blocks})
    )
    take_for_far(monkeypatch)
    with Reads(pipe.unet if name == "sd" else pipe.transformer) as reads:
        assert torch.equal(picture(name, pipe), near)
    assert set(pattern(pipe)) == {"##.#.#"}
    assert reads.counts == expected


@settings(max_examples=60)
@given(st.lists(st.sampled_from([None, *EDITS]), min_size=2, max_size=6), st.integers(1, 2), st.sampled_from([1, 9]))
def test_no_step_is_skipped_across_an_edit_even_if_that_is_seen_late(edits, branches, in_a_row):
    models = cached(Denoiser(type("Cached", (Scaled,), {})), max_in_a_row=in_a_row)
    models = models, Denoiser(type("Plain", (Scaled,), {}))
    keywords = {"per_token": torch.ones(5, 1)}
    with pytest.MonkeyPatch.context() as patch:
        take_for_far(patch)
        for step, edit in enumerate([None, *edits, None, None, None]):
            for model in models if edit else ():
                EDITS[edit](model.blocks[3], keywords, 1 + step / 10)
            for x in (X, -X)[:branches]:
                assert_matches(*(model(x, torch.tensor(-step * 1e-12), **keywords) for model in models))
    for marks in pattern(models[0]):
        assert all(mark == "#" for mark, edit in zip(marks[1:], edits, strict=False) if edit)
        assert "." in marks[-3:]
        assert in_a_row == 1 or marks == "#" + "".join("#" if edit else "." for edit in edits) + "..."


@pytest.mark.parametrize(
    ("times", "expected"), [((9, 8, 7, 6, 5), "#...."), ((9, 8, 7, 9, 8), "#..##"), ((9, 8, 8, 7, 6), "#.#..")]
)
def test_a_timestep_that_belies_the_scheduler_starts_afresh(monkeypatch, times, expected):
    take_for_far(monkeypatch)
    model, scheduler = cached(), SimpleNamespace(timesteps=torch.arange(9.0, 0, -1), step_index=None)
    model.forward.step.cache.state.runtime = SimpleNamespace(pipeline=SimpleNamespace(scheduler=scheduler), pager=None)
    for step, time in enumerate(times):
        model(X, torch.tensor(time))
        scheduler.step_index = step + 1
    assert pattern(model) == [expected]


def test_a_residual_that_starts_to_move_or_jumps_is_seen(monkeypatch):
    take_for_far(monkeypatch)
    model = cached()
    for step, size in enumerate([1.0, 1.0, 1.05, 1.1, 2.0, 2.1]):
        model(X, -step, down_intrablock_additional_residuals=[torch.full((3,), size)])
    assert pattern(model) == ["#.#.#."]
