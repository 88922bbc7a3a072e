"""A bundle's folder and manifest, its ranges, and what is refused. The model is a toy."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny_pipelines import build
from torch import nn
from toy_models import Stack, assert_matches, tokens

import hotblocks
from hotblocks import HotblocksError, HotblocksWarning
from hotblocks.bundles import conditions, machine
from hotblocks.bundles.folder import open_bundle, write_manifest
from hotblocks.bundles.ranges import parse_ranges
from hotblocks.cli import main
from hotblocks.compiler.backends import onnx

pytestmark = [pytest.mark.filterwarnings("error::hotblocks.HotblocksWarning"), pytest.mark.usefixtures("no_grad")]
RELEASED = Path(__file__).parent / "format-1"


class Mixer(nn.Module):
    """What the released bundle was made from, so it must never change."""

    def __init__(self):
        super().__init__()
        self.gain = 2.0
        self.weight = nn.Parameter(torch.arange(96.0).reshape(8, 12) / 64)
        self.eval()

    def forward(self, x, shift=0.0):
        return {"mixed": self.gain * torch.tanh(x @ self.weight / 8) + shift}


@pytest.fixture
def folder(tmp_path):
    return Path(shutil.copytree(RELEASED, tmp_path / "bundle"))


def edit(folder, change):
    """As another program that writes bundles would, with a checksum to match."""
    manifest = open_bundle(folder).manifest
    change(manifest)
    write_manifest(folder, manifest)


def graph(manifest):
    return manifest["models"]["Mixer"]["graphs"][0]


@pytest.mark.parametrize("spelling", ["{}", "{}/", "{}/manifest.json"])
def test_a_released_bundle_still_opens(spelling):
    model = hotblocks.optimize(Mixer(), bundle=spelling.format(RELEASED))
    for batch, shift in ((1, 0.0), (4, -3.0)):
        x = tokens(batch=batch)
        assert_matches(model(x, shift=shift)["mixed"], Mixer()(x, shift)["mixed"])
    assert_matches(model(x)["mixed"], Mixer()(x)["mixed"])
    assert [record.source for record in hotblocks.report(model).graphs] == ["bundle"]


def test_a_manifest_that_windows_saved_again_is_the_same(folder):
    file = folder / "manifest.json"
    file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    (folder / "Mixer" / ".DS_Store").touch()
    hotblocks.optimize(Mixer(), bundle=folder)


def rewrite(file, old, new):
    file.write_bytes(file.read_bytes().replace(old, new))


def link_outside(folder, name):
    (folder / name).rename(folder.parent / "elsewhere")
    (folder / name).symlink_to(folder.parent / "elsewhere")


FAULTS = [
    (shutil.rmtree, "no such folder"),
    (lambda folder: (folder / "manifest.json").unlink(), "has no manifest.json"),
    (lambda folder: (folder / "manifest.json").write_text("{"), "damaged, since manifest.json is cut short"),
    (lambda folder: (folder / "manifest.json").write_text("[]"), "is not a bundle's"),
    (lambda folder: rewrite(folder / "manifest.json", b'"most": 4', b'"most": 9'), "manifest.json was altered"),
    (lambda folder: rewrite(folder / "manifest.json", b'version": 1', b'version": 2'), "format 2.*Upgrade hotblocks"),
    (lambda folder: (folder / "Mixer/model.onnx.data").write_bytes(b"0"), "model.onnx.data' is cut short or altered"),
    (lambda folder: (folder / "Mixer/model.onnx").unlink(), "model.onnx' is missing"),
    (lambda folder: (folder / "Mixer/graph.json").touch(), "does not list 'graph.json'"),
    (lambda folder: link_outside(folder, "Mixer/model.onnx"), "leads out of its folder"),
    (lambda folder: link_outside(folder, "Mixer"), "leads out of its folder"),
    (lambda folder: edit(folder, lambda m: m["files"].update({"../x": ""})), "leads out of its folder"),
    (lambda folder: edit(folder, lambda m: graph(m).update(folder=str(folder.parent))), "leads out of its folder"),
    (lambda folder: edit(folder, lambda m: m["models"]["Mixer"].update(identity="..\\x")), "leads out of its folder"),
    (lambda folder: edit(folder, lambda m: m.pop("models")), "makes no sense"),
    (lambda folder: edit(folder, lambda m: m.pop("files")), "makes no sense"),
    (lambda folder: edit(folder, lambda m: m.pop("dtype")), "makes no sense"),
    (lambda folder: edit(folder, lambda m: m["models"]["Mixer"].pop("limits")), "makes no sense"),
    (lambda folder: edit(folder, lambda m: m.update(backend="coreml")), "no back end 'coreml'"),
]


@pytest.mark.parametrize(("fault", "message"), FAULTS)
def test_a_faulty_bundle_is_named_and_the_model_left_alone(fault, message, folder):
    fault(folder)
    model = Mixer()
    with pytest.raises(HotblocksError, match=message):
        hotblocks.optimize(model, bundle=folder)
    assert "forward" not in vars(model)


def test_a_manifests_text_is_never_run(folder, tmp_path):
    edit(folder, lambda m: graph(m)["form"].update(conditions=[f"open({str(tmp_path / 'ran')!r}, 'w')"]))
    with pytest.raises(HotblocksError, match="is not arithmetic on sizes"):
        hotblocks.optimize(Mixer(), bundle=folder)(tokens())
    assert not (tmp_path / "ran").exists()


_terms = st.recursive(
    st.sampled_from(["n0", "n1", "1", "2", "7"]),
    lambda inner: st.builds(
        str.format,
        st.sampled_from(["({} + {})", "({} - {})", "{} * {}", "({}) // 2 + {}", "max({}, -{})"]),
        inner,
        inner,
    ),
    max_leaves=6,
)


@given(_terms, st.sampled_from(["==", "!=", "<=", "% 2 <"]), _terms, st.integers(1, 9), st.integers(1, 9))
def test_conditions_mean_what_python_would(left, comparison, right, n0, n1):
    text = f"{left} {comparison} {right}"
    assert (conditions.unmet([text], {"x": torch.empty(n0, n1)}) is None) == eval(text, {"n0": n0, "n1": n1})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m["hardware"]["instructions"].append("sve9"), "a CPU with sve9, which this one lacks"),
        (lambda m: m["hardware"].update(system="darwin on arm64"), "built for darwin on arm64"),
        (lambda m: m["made_with"].update(torch="2.11.9"), "built with torch 2.11.9, and this is"),
        (lambda m: m["hardware"]["instructions"].clear(), None),
        (lambda m: m["made_with"].update(diffusers="0.1", hotblocks="0.0"), None),
    ],
)
def test_native_code_needs_its_instructions_and_its_torch(change, message, folder):
    cpu = torch.device("cpu")
    manifest = {"backend": "aoti", "hardware": machine.hardware("aoti", cpu), "made_with": machine.versions("aoti")}
    change(manifest)
    if message is None:
        assert machine.mismatch(manifest, cpu) is None
        return
    edit(folder, lambda old: old.update(manifest))
    with pytest.raises(HotblocksError, match=message):
        hotblocks.optimize(Mixer(), bundle=folder)


def test_an_onnx_bundle_outlives_the_versions_that_made_it(folder):
    edit(folder, lambda m: m["made_with"].update(dict.fromkeys(m["made_with"], "0.1")))
    model = Mixer()
    model.added_since = True
    with pytest.warns(HotblocksWarning, match="made with torch 0.1.*cannot be compared.*added_since"):
        assert_matches(hotblocks.optimize(model, bundle=folder)(tokens())["mixed"], Mixer()(tokens())["mixed"])
    model.gain = 3.0
    with pytest.raises(HotblocksError, match=r"gain was 2\.0, and that is now 3\.0"):
        hotblocks.optimize(model, bundle=folder)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backend": "openvino"}, "for the onnx back end, not openvino"),
        ({"memory": "1GiB"}, "cannot stream"),
        ({"compile": False}, "`compile` cannot change it"),
        ({"cuda_graphs": True}, "`cuda_graphs` cannot change it"),
        ({"dtype": "bf16"}, "made for float32"),
        ({"bundle": 3}, "Give the path"),
    ],
)
def test_options_that_contradict_a_bundle_are_refused(options, message):
    model = Mixer()
    with pytest.raises(HotblocksError, match=message):
        hotblocks.optimize(model, **{"bundle": RELEASED, **options})
    assert model.weight.dtype == torch.float32


def test_another_model_a_wrong_call_and_training_are_refused():
    with pytest.raises(HotblocksError, match="holds a Mixer"):
        hotblocks.optimize(Stack(), bundle=RELEASED)
    model = hotblocks.optimize(Mixer(), bundle=RELEASED)
    with pytest.raises(HotblocksError, match=r"x.shape\[1\] is 6 and must be 5"):
        model(tokens(6))
    with pytest.raises(HotblocksError, match="takes x in float32, not float64"):
        model(tokens().double())
    with torch.enable_grad(), pytest.raises(HotblocksError, match="no backward pass"):
        model(tokens())


def export(model, output, **keywords):
    return hotblocks.export(model, output, **{"backend": "onnx", "args": (tokens(),), **keywords})


def test_an_optimised_model_exports_and_only_a_bundle_is_overwritten(folder):
    model = hotblocks.optimize(Stack(depth=2), backend="eager")
    with pytest.raises(HotblocksError, match="already holds a bundle"):
        export(model, folder)
    (folder / "notes.txt").touch()
    with pytest.raises(HotblocksError, match=r"notes\.txt is no part of the bundle"):
        export(model, folder, overwrite=True)
    with pytest.raises(HotblocksError, match="neither empty nor a sound bundle"):
        export(model, folder / "Mixer", overwrite=True)
    with pytest.raises(HotblocksError, match="is a file"):
        export(model, folder / "notes.txt", overwrite=True)
    (folder / "notes.txt").unlink()
    state = torch.get_rng_state()
    bundle = export(model, folder, overwrite=True, batch="2-3", args=(tokens().double(),))
    assert torch.equal(state, torch.get_rng_state())
    assert list(folder.parent.iterdir()) == [folder] and not (folder / "Mixer").exists()
    assert_matches(hotblocks.optimize(model, bundle=bundle)(tokens(batch=3)), Stack(depth=2)(tokens(batch=3)))


class Tabled(Mixer):
    """With what no checkpoint or config holds."""

    def __init__(self):
        super().__init__()
        self.squash, self._gain = torch.tanh, 2.0
        self.register_buffer("table", torch.arange(12.0).cos(), persistent=False)

    def forward(self, x, timestep):
        return self._gain * self.squash(x @ self.weight) + self.table + timestep[:, None, None]


@pytest.fixture(scope="module")
def tabled(tmp_path_factory):
    return export(Tabled(), tmp_path_factory.mktemp("tabled"), backend="openvino", args=(tokens(), torch.ones(2)))


@pytest.mark.parametrize("is_loaded", [False, True])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: setattr(model, "squash", torch.relu), 'squash was "tanh", and that is now "relu"'),
        (lambda model: setattr(model, "_gain", 3.0), "_gain was 2.0"),
        (lambda model: model.table.copy_(model.table.flip(0)), "table.* has other values"),
    ],
)
def test_what_no_checkpoint_holds_is_compared_too(change, message, is_loaded, tabled):
    model = hotblocks.optimize(Tabled(), bundle=tabled) if is_loaded else Tabled()
    change(model)
    with pytest.raises(HotblocksError, match=message):
        model(tokens(), torch.ones(2)) if is_loaded else hotblocks.optimize(model, bundle=tabled)


def test_a_table_s_last_bits_and_an_expanded_timestep_are_no_obstacle(tabled):
    model = Tabled()
    model.table.mul_(1 + 1e-6)
    call = tokens(batch=1), torch.tensor(3.0).expand(1)
    assert_matches(hotblocks.optimize(model, bundle=tabled)(*call), Tabled()(*call))


@pytest.mark.parametrize(
    ("output", "message"), [(".", "current folder"), ("", "current folder"), ("a" * 300, "Cannot write")]
)
def test_an_output_that_cannot_be_replaced_is_refused_at_once(output, message, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    assert main(["export", "some/model", "--backend", "onnx", "--output", output]) == 2
    assert message in capfd.readouterr().err


def test_the_home_of_nobody_is_only_a_missing_folder():
    with pytest.raises(HotblocksError, match="no such folder"):
        open_bundle("~no-such-user/bundle")


def test_axes_that_are_equal_by_coincidence_keep_their_own_names(tmp_path):
    class Pooled(Mixer):
        def forward(self, x, encoder_hidden_states):
            return x + encoder_hidden_states.mean(1, keepdim=True)

    file = export(Pooled(), tmp_path, args=(tokens(), tokens()), batch=(2, 3), tokens=(2, 3)).path("Pooled/model.onnx")
    assert onnx.library().InferenceSession(file).get_inputs()[1].shape == ["batch", "tokens", 8]


class BranchesOnOne(Mixer):
    def forward(self, x):
        return x + 1 if x.shape[0] == 1 else x @ self.weight[:, :8]


def test_a_graph_that_is_wrong_at_one_shape_is_not_kept(folder):
    before = {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}
    with pytest.raises(HotblocksError, match=r"differs from eager by .* at the shape \[1, 5, 8\].*Nothing was written"):
        export(BranchesOnOne(), folder, overwrite=True)
    assert {file: file.read_bytes() for file in folder.parent.rglob("*") if file.is_file()} == before


def test_an_interrupted_export_leaves_nothing(tmp_path, monkeypatch):
    def interrupt(program, interface, folder):
        (folder / "model.onnx").touch()
        raise KeyboardInterrupt

    monkeypatch.setattr(onnx, "write", interrupt)
    with pytest.raises(KeyboardInterrupt):
        export(Mixer(), tmp_path / "bundle")
    assert not list(tmp_path.iterdir())


def test_half_precision_is_checked_against_a_wider_run(tmp_path):
    bundle = export(Stack().bfloat16(), tmp_path, backend="openvino")
    assert 0 < max(bundle.manifest["models"]["Stack"]["errors"]) < 0.02


@pytest.mark.parametrize(
    ("model", "keywords", "message"),
    [
        (Mixer, {"backend": "inductor"}, "Use one of aoti, onnx, openvino, tensorrt"),
        (Mixer, {"backend": "tensorrt"}, "needs an NVIDIA GPU"),
        (Mixer, {"args": ()}, "give `args` and `kwargs`"),
        (Mixer, {"args": tokens()}, "`args` is a tuple"),
        (Mixer, {"args": (torch.ones(2, 3),)}, "itself does not run"),
        (Mixer, {"height": 64}, "has no height to set"),
        (Mixer, {"batch": (1, 4), "static": True}, "static contradicts"),
        (Mixer, {"dtype": "bf16"}, "cannot compute in bfloat16"),
        (lambda: Mixer().train(), {}, r"Call \.eval\(\)"),
        (lambda: build("sd").vae, {}, "Export its .decoder"),
        (lambda: build("ddpm"), {"args": (), "width": "16-32"}, "DDPMPipeline has no width to set"),
        (lambda: build("ddpm"), {"args": (), "tokens": 77}, "DDPMPipeline has no tokens to set"),
        (lambda: build("sd"), {"args": (), "kwargs": {"num_frames": 9}}, "takes no num_frames"),
        (lambda: build("sd"), {"args": (), "height": (20, 64)}, "failed at .*height 20.*divisible by 8"),
        (lambda: hotblocks.optimize(Stack(depth=8), memory=2048), {}, "is streamed"),
    ],
)
def test_a_bad_request_names_the_fix(model, keywords, message, tmp_path):
    with pytest.raises(HotblocksError, match=message):
        export(model(), tmp_path / "bundle", **keywords)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "spelling", [(1, 4), [1, 4], "1-4", " 1 - 4 ", "1..4", "1:4", "1,4", "1\u20134", "1 to 4", "(1, 4)"]
)
def test_spellings_of_a_range(spelling):
    assert parse_ranges({"batch": spelling, "width": None}, static=False) == {"batch": (1, 4)}


@pytest.mark.parametrize("text", ["0", "4-1", "1-2-3", "-1", "1.5", "many", "", "99999", "1,024"])
def test_the_command_refuses_a_bad_range_in_one_line(text, tmp_path, capfd):
    assert main(["export", "some/model", "--backend", "onnx", "--output", str(tmp_path), f"--batch={text}"]) == 2
    [line] = capfd.readouterr().err.splitlines()
    assert line.startswith("error: batch cannot be")


def test_the_manifest_is_versioned_and_names_no_path(tmp_path):
    export(Mixer(), tmp_path)
    for file in tmp_path.glob("*.json"):
        assert json.loads(file.read_text())["format_version"] == 1
        assert tmp_path.name not in file.read_text()
