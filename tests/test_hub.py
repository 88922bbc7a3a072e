import pytest
from mock_hub import COMMIT, MockHub

from hotblocks import HotblocksError
from hotblocks.loading.hub import parse_hub_name

UNET = "unet/diffusion_pytorch_model.safetensors"


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    server = MockHub(tmp_path_factory.mktemp("hub"))
    yield server
    server.close()


def test_only_the_needed_files_are_downloaded_and_then_work_offline(hub, saved):
    files = hub.add("a/sd", saved("sd"))
    needed = set(files)
    extras = ["v1.ckpt", "v1.safetensors", "README.md", "unet/model.onnx", "unet/diffusion_pytorch_model.bin"]
    files |= dict.fromkeys([*extras, "unet/diffusion_pytorch_model.fp16.safetensors", "tokenizer/run.py"], b"unwanted")
    hub.downloads.clear()
    assert hub.load("a/sd/") == "StableDiffusionPipeline"
    assert set(hub.downloads) == needed
    with hub.unreachable():
        assert hub.load("a/sd") == hub.load("a/sd", COMMIT) == "StableDiffusionPipeline"


def test_a_flat_repository_loads(hub, saved):
    hub.repos["a/flat"] = {name.rpartition("/")[2]: data for name, data in hub.add("a/flat", saved("ddpm")).items()}
    assert hub.load("a/flat") == "DDPMPipeline"


def test_an_interrupted_download_is_refused_offline_and_finished_online(hub, saved):
    files = hub.add("a/cut", saved("ddpm"))
    files[UNET] = files[UNET][:-4] + b"\0\0\0\0"  # so that no other test has cached this blob
    hub.refused_files = {UNET}
    with pytest.raises(HotblocksError, match="download of a/cut is incomplete"):
        hub.load("a/cut")
    hub.refused_files = set()
    with hub.unreachable(), pytest.raises(HotblocksError, match=r"incomplete.*Check the network"):
        hub.load("a/cut")
    assert hub.load("a/cut") == "DDPMPipeline"


def test_hub_errors_give_cause_and_fix(hub, saved):
    hub.add("a/gated", saved("ddpm"))
    hub.gated.add("a/gated")
    hub.repos["a/bert"] = {"config.json": b"{}"}
    pickled = hub.add("a/pickled", saved("ddpm"))
    pickled["unet/diffusion_pytorch_model.bin"] = pickled.pop(UNET)
    for model, revision, message in [
        ("a/absent", None, "no folder or hub model a/absent. Check the name"),
        ("a/gated", None, "is gated.*hf auth login"),
        ("a/bert", "v9", "has no revision 'v9'"),
        ("a/bert", None, "not a diffusers pipeline"),
        ("a/pickled", None, "only pickled weights.*optimize"),
        ("a/b/c", None, "neither a folder nor a hub id"),
    ]:
        with pytest.raises(HotblocksError, match=message) as caught:
            hub.load(model, revision)
        assert "\n" not in str(caught.value)
    with hub.unreachable(), pytest.raises(HotblocksError, match="Check the network"):
        hub.load("a/absent")


@pytest.mark.parametrize(
    ("text", "revision"),
    [
        ("https://huggingface.co/owner/name", None),
        ("huggingface.co/owner/name/?library=diffusers", None),
        ("https://hf.co/owner/name/tree/v2/unet", "v2"),
        ("https://huggingface.co/owner/name/tree/refs%2Fpr%2F1", "refs/pr/1"),
    ],
)
def test_a_pasted_address_gives_the_id_and_revision(text, revision):
    assert parse_hub_name(text) == ("owner/name", revision)
