"""Malformed configs, and text in files that would act on a terminal."""

import inspect
import io
import json
import shutil
import sys
from pathlib import Path

import diffusers
import pytest
from command_line import command  # noqa: F401
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from hotblocks.cli import main
from hotblocks.cli.progress import ProgressDisplay
from hotblocks.cli.terminal import InertStream, inert_output
from hotblocks.loading.configs import check_config

ESCAPES = "\x1b[31m\x1b]0;title\x07\x9b2J\x08\u202e"
UNET, SCHEDULER, INDEX = "unet/config.json", "scheduler/scheduler_config.json", "model_index.json"


@pytest.fixture
def run(command):  # noqa: F811
    return command


def edited(source, file, folder="model", **values):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    path = Path(folder, file)
    path.write_text(json.dumps(json.loads(path.read_text()) | values))
    return Path(folder)


def assert_inert(text):
    assert not set(text) & set("\x1b\x07\x9b\x08\u202e")


@pytest.mark.parametrize("file", [INDEX, UNET, SCHEDULER])
@pytest.mark.parametrize("text", ["[" * 200_000, '{"a":' * 5000, "", "[]", "{", "\0"], ids=lambda text: ascii(text[:5]))
def test_a_config_that_is_no_json_object_is_named(run, saved, file, text):
    (edited(saved("ddpm"), file) / file).write_text(text)
    assert file in run.error(Path("model"))


@pytest.mark.parametrize(
    ("file", "name", "value"),
    [
        (UNET, "sample_size", "8"),
        (UNET, "sample_size", [8, -8]),
        (UNET, "flip_sin_to_cos", "false"),
        (UNET, "norm_eps", "1e-5"),
        (UNET, "layers_per_block", 10**12),
        (SCHEDULER, "beta_end", float("nan")),
        (SCHEDULER, "num_train_timesteps", None),
        (SCHEDULER, "steps_offset", [1]),
    ],
)
def test_a_value_that_cannot_be_meant_is_named(run, saved, file, name, value):
    assert f"{file}, {name} cannot be {json.dumps(value)}" in run.error(edited(saved("ddpm"), file, **{name: value}))


@settings(max_examples=20, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.sampled_from([INDEX, UNET, SCHEDULER]),
    st.integers(0, 1000),
    st.sampled_from([None, ESCAPES, -1, 0, 1.5, True, [], {}, [[1]], [None], ["transformers", "pipeline"]]),
)
def test_any_value_in_a_config_gives_a_picture_or_one_error(run, saved, file, place, value):
    names = list(json.loads((saved("ddpm") / file).read_text()))
    status = run.run(edited(saved("ddpm"), file, **{names[place % len(names)]: value}))
    assert (status, run.err.count("error: ")) in [(0, 0), (2, 1)]
    assert_inert(run.out + run.err)


def test_a_failure_inside_diffusers_is_one_line_and_one_of_ours_is_not_hidden(run, saved, monkeypatch):
    assert run.run(edited(saved("ddpm"), UNET, sample_size=None)) == 2
    assert "DDPMPipeline.__call__ in diffusers failed (TypeError" in run.err.splitlines()[-1]
    monkeypatch.setattr("hotblocks.generation.arguments._check_sizes", None)
    with pytest.raises(TypeError):
        run.run("ddpm")


def test_the_defaults_of_every_class_of_diffusers_pass(tmp_path):
    kinds = [getattr(module, name) for module in (diffusers.models, diffusers.schedulers) for name in module.__all__]
    configured = [kind for kind in kinds if isinstance(kind, type) and issubclass(kind, diffusers.ConfigMixin)]
    assert len(configured) > 150
    for kind in configured:
        parameters = inspect.signature(kind.__init__).parameters.values()
        defaults = {each.name: each.default for each in parameters if each.default is not each.empty}
        (tmp_path / "config.json").write_text(json.dumps(defaults, default=lambda _: None))
        check_config(tmp_path / "config.json", kind)


def test_escapes_in_settings_and_names_are_not_passed_on(run, saved):
    tuned = {"format_version": 1, "settings": {}, "tuned_for": {"model": ESCAPES}}
    Path("settings.json").write_text(json.dumps(tuned))
    assert run.run(edited(saved("ddpm"), UNET, **{ESCAPES: 1}), "--config", "settings.json", "-o", f"{ESCAPES}/") == 0
    assert "\ufffd[31m" in run.out
    assert "was tuned with model \ufffd[31m" in run.err
    assert_inert(run.out + run.err)


@pytest.mark.parametrize(
    "words",
    [
        ["generate"],
        ["tune"],
        ["bench"],
        ["cache", "warm"],
        ["export", "--backend", "aoti", "-o", "bundle"],
        ["inspect"],
        ["explain"],
    ],
    ids=" ".join,
)
def test_no_command_passes_an_escape_on_in_its_error(run, saved, capfd, words):
    folder = edited(saved("ddpm"), UNET, f"model{ESCAPES}", time_embedding_type=ESCAPES, act_fn=ESCAPES)
    assert main([*words, str(folder)]) in (1, 2)
    assert_inert("".join(capfd.readouterr()))


def test_on_a_terminal_our_bars_are_drawn_and_a_librarys_escapes_are_not(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    with inert_output(), ProgressDisplay().loading(f"name{ESCAPES}"):
        print("\x1b]8;;https://example.com\x1b\\link", file=sys.stderr)
    assert "\x1b[?25l" in terminal.getvalue()  # rich hides the cursor
    assert "\ufffd]8;;" in terminal.getvalue()
    assert "\x1b]" not in terminal.getvalue()


def test_a_downloads_bars_still_move():
    stream = InertStream(written := io.StringIO())
    stream.write("\x1b[A\x1b[A")
    stream.write("\rname\r\x1b[A 50%")
    assert written.getvalue() == "\x1b[A\x1b[A\rname\ufffd\ufffd[A 50%"
