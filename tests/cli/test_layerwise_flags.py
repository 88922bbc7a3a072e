import json

import command_line
import pytest
import torch
from command_line import assert_same, plain
from tiny_pipelines import build

from hotblocks.byte_sizes import parse_size
from hotblocks.cli.compat.layerwise import Offload, persistent_leaves

command = command_line.command

ON, ASYNC = "--layerwise-offload", "--layerwise-async-transfer"


def plan_of(command, *flags):
    return {row["name"]: row for row in command.outcome("flux", "--dry-run", *flags)["plan"]["components"]}


def manual_for(name, module, **flags):
    given = {"layerwise_offload": True} | {f"layerwise_{flag}": value for flag, value in flags.items()}
    return Offload.from_flags(given, has_memory=False)(name, module)


@pytest.mark.parametrize(
    ("count", "buckets", "bins", "kept"),
    [
        (32, 16, 4, [0, 1, 2, 3, 8, 9, 10, 11, 16, 17, 18, 19, 24, 25, 26, 27]),
        (10, 4, 3, [0, 1, 3, 6]),
        (10, 2, 5, [0, 5]),
        (3, 99, 2, [0, 1, 2]),
        (5, 0, 4, []),
        (0, 4, 4, []),
    ],
)
def test_the_leaves_that_cache_dit_keeps(count, buckets, bins, kept):
    assert persistent_leaves(count, buckets, bins) == kept


def test_buckets_are_the_bytes_of_leaves_and_not_blocks():
    def block(width):
        return torch.nn.Sequential(torch.nn.Linear(width, 1, bias=False), torch.nn.ReLU(), torch.nn.LayerNorm(1))

    model = torch.nn.Sequential(block(10), block(100))
    assert manual_for("transformer", model, persistent_buckets=2).keep_bytes == 4 * (10 + 2)
    assert manual_for("transformer", model, persistent_buckets=2, persistent_bins=2).keep_bytes == 4 * (10 + 100)


def test_text_encoders_inherit_what_is_not_set_for_them():
    flags = {"async_transfer": True, "transfer_buckets": 9, "max_inflight_prefetch_bytes": "1GB"}
    flags["text_max_copy_streams"] = 2
    main, text = (manual_for(name, torch.nn.Linear(1, 1), **flags) for name in ("vae", "text_encoder_2"))
    assert (main.blocks_ahead, text.blocks_ahead) == (4, 2)
    assert main.most_bytes_ahead == text.most_bytes_ahead == 1024**3


@pytest.mark.parametrize(
    ("prefix", "component"), [("--layerwise-", "transformer"), ("--layerwise-text-", "text_encoder")]
)
@pytest.mark.parametrize(
    ("before", "change", "key", "grows"),
    [
        ("", "async-transfer", "slots", True),
        ("async-transfer", "transfer-buckets=3", "slots", True),
        ("async-transfer transfer-buckets=3", "max-copy-streams=1", "slots", False),
        ("async-transfer transfer-buckets=4", "prefetch-limit", "slots", False),
        ("async-transfer", "max-inflight-prefetch-bytes=1kib", "slots", False),
        ("", "persistent-buckets=12", "kept_bytes", True),
    ],
)
def test_each_flag_changes_the_plan(command, prefix, component, before, change, key, grows):
    flags = [ON, *(prefix + flag for flag in before.split())]
    old, new = plan_of(command, *flags), plan_of(command, *flags, prefix + change)
    assert "warning" not in command.err
    assert new[component][key] > old[component][key] if grows else new[component][key] < old[component][key]
    if "text" in prefix:
        assert new["transformer"] == old["transformer"]


def test_bins_spread_the_kept_blocks(command):
    flags = [ON, "--layerwise-persistent-buckets", 50]
    together = plan_of(command, *flags)["transformer"]["kept_blocks"]
    apart = plan_of(command, *flags, "--layerwise-persistent-bins", 2)["transformer"]["kept_blocks"]
    assert together[:2] == [0, 1]
    assert {0, 4} <= set(apart)
    assert 3 not in apart


@pytest.mark.parametrize(
    ("main", "text"),
    [
        ("--layerwise-persistent-buckets=2", "--layerwise-text-persistent-bins=2"),
        (ASYNC, "--no-layerwise-text-async-transfer"),
    ],
)
def test_a_text_flag_overrides_the_main_value_for_text_encoders_alone(command, main, text):
    old, new = plan_of(command, ON, main), plan_of(command, ON, main, text)
    assert new["text_encoder"] != old["text_encoder"]
    assert new["transformer"] == old["transformer"]


def test_the_prefetch_limit_leaves_a_block_ahead(command):
    assert plan_of(command, ON, ASYNC, "--layerwise-prefetch-limit")["transformer"]["slots"] == 2


@pytest.mark.parametrize(("flag", "kept"), [(ON, 0), ("--sequential-cpu-offload", 0), ("--cpu-offload", 8)])
def test_offloading_keeps_the_picture_and_the_memory_that_it_prints(command, flag, kept):
    text = ["--prompt", "x", "--height", 32, "--width", 32, "--seed", 0]
    expected = plain(build("flux"), 0, prompt="x", height=32, width=32)
    assert_same(command.pictures("flux", *text, flag), expected)
    outcome = json.loads(command.out)
    rows = {row["name"]: row for row in outcome["plan"]["components"]}
    assert len(rows["transformer"]["kept_blocks"]) == kept
    assert f"--memory {outcome['memory']}." in command.err
    total = sum(row["bytes"] for row in rows.values())
    assert 0 < outcome["report"]["peak_weight_bytes"] <= parse_size(outcome["memory"]) < total
    assert_same(command.pictures("flux", *text, "--memory", outcome["memory"]), expected)


@pytest.mark.parametrize(
    ("name", "flags", "notice"),
    [
        ("flux", ["--layerwise-transfer-buckets", 2], "without --layerwise-async-transfer"),
        ("flux", ["--layerwise-text-prefetch-limit"], "without --layerwise-text-async-transfer"),
        ("flux", ["--layerwise-persistent-bins", 2], "without --layerwise-persistent-buckets"),
        ("ddpm", ["--layerwise-text-persistent-buckets", 2], "no text encoder"),
    ],
)
def test_a_flag_with_no_effect_gets_a_warning(command, name, flags, notice):
    assert command.run(name, "--dry-run", ON, *flags) == 0
    [line] = [line for line in command.err.splitlines() if line.startswith("warning: ")]
    assert flags[0] in line
    assert notice in line
    assert "amount to --memory" in command.out


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        (["--max-autotune"], {"mode": "max-autotune-no-cudagraphs"}),
        (["--max-autotune", "--cuda-graph"], {"mode": "max-autotune", "cuda_graphs": True}),
        (["--full-graph"], {"strict": True}),
    ],
)
def test_compile_flags_become_options(command, flags, options):
    given = command.outcome("ddpm", "--compile", "--backend", "eager", *flags)["settings"]["options"]
    assert given == {"device": "cpu", "dtype": "fp32", "compile": True, "backend": "eager", **options}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([ASYNC], "--layerwise-async-transfer needs --layerwise-offload"),
        (["--layerwise-persistent-buckets", 0], "needs --layerwise-offload"),
        (["--cpu-offload", "--no-layerwise-text-prefetch-limit"], "needs --layerwise-offload"),
        ([ON, "--memory", "1GiB"], "--memory and --layerwise-offload"),
        ([ASYNC, "--memory", "1GiB"], "--memory and --layerwise-async-transfer"),
        ([ON, "--cpu-offload"], "--layerwise-offload and --cpu-offload"),
        ([ON, "--layerwise-transfer-buckets", 0], "--layerwise-transfer-buckets"),
        ([ON, "--layerwise-persistent-buckets", -1], "--layerwise-persistent-buckets"),
        ([ON, "--layerwise-text-max-inflight-prefetch-bytes", "lots"], "-text-max-inflight-prefetch-bytes: 'lots'"),
        (["--max-autotune"], "contradicts --no-compile"),
        (["--compile", "--max-autotune", "--mode", "lite"], "contradicts --mode"),
        (["--compile", "--full-graph", "--no-strict"], "contradicts --no-strict"),
        (["--disable-fuse-lora"], "needs a LoRA"),
        (["--parallel", "ulysses"], 'parallel="context" needs a process for each device'),
        (["--parallel", "ring"], "--parallel ring is not supported: the nearest is --parallel context"),
        (["--parallel-vae"], "only the denoiser"),
        (["--attn", "flash"], "attention='flash' needs a cuda device"),
        (["--compile-vae"], "hotblocks.optimize(pipe.vae)"),
        (["--extra-input-kwargs", "x"], "hotblocks.load"),
    ],
)
def test_bad_and_unsupported_flags_are_one_line(command, flags, message):
    assert message in command.error("ddpm", *flags)
