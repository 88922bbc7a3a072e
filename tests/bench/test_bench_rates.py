"""Operation counts, the machine's rate, the profile, the interval and kept caches."""

import csv
from dataclasses import replace

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from hotblocks.bench import measure as measuring
from hotblocks.bench.case import Case
from hotblocks.bench.flops import count_flops
from hotblocks.bench.kept_caches import KeptCaches
from hotblocks.bench.profiling import kind_of, profile_step
from hotblocks.bench.result_files import write_results
from hotblocks.bench.results import Measurements, Results, summarise
from hotblocks.bench.table import render
from hotblocks.bench.workloads import WORKLOADS

VAE = Case("vae_decoder", device="cpu", dtype="float32", tiny=True, height=32, width=48)


def timed(*seconds, rate=100.0, **more):
    steps = [{"seconds": each, "peak_bytes": 1, "memory_method": "RSS", "matmul_rate": rate} for each in seconds]
    return Measurements(cold={"seconds": 30.0}, steps=steps, **more)


def test_the_decoder_makes_a_picture_as_one_graph():
    workload = WORKLOADS["vae_decoder"]
    model, step = workload.build(VAE), workload.step(VAE)
    [picture] = step.run(torch.compile(model, backend="eager", fullgraph=True))
    assert picture.shape == (1, 3, 32, 48)
    torch.testing.assert_close(picture, model.decoder(model.post_quant_conv(step.kwargs["latents"])))
    assert workload.complete(Case("vae_decoder")).height == 256


def test_attention_is_counted_once_whichever_kernel_runs():
    query, key = torch.randn(2, 3, 5, 8), torch.randn(2, 3, 7, 8)
    for kernel in (SDPBackend.FLASH_ATTENTION, SDPBackend.MATH):
        with sdpa_kernel(kernel):
            assert count_flops(lambda: scaled_dot_product_attention(query, key=key, value=key)) == 4 * 2 * 3 * 5 * 7 * 8


def test_rates_are_eagers_count_over_each_rows_time(tmp_path):
    rows = summarise({"eager": timed(4, 4, flops=200), "hotblocks": timed(1, 1)})
    assert [(row.flops_per_second, row.share_of_matmul_rate) for row in rows] == [(50, 0.5), (200, 2)]
    write_results(Results({"model": "flux"}, {"threads": 2}, rows), tmp_path / "a.csv", overwrite=False)
    header = next(csv.reader((tmp_path / "a.csv").read_text().splitlines()))
    assert header[23:26] == ["speedup_over_by_hand", "model", "threads"] and "flops_per_second" in header[26:]


@pytest.mark.parametrize(("rounds", "interval", "confidence"), [(5, [1, 5], 15 / 16), (10, [2, 9], 1 - 22 / 1024)])
def test_the_interval_is_the_sign_tests(rounds, interval, confidence):
    _, ours = summarise({"eager": timed(*range(1, rounds + 1)), "hotblocks": timed(*[1] * rounds)})
    assert (ours.speedup_interval, ours.speedup_confidence) == (interval, confidence)


# It stays defined, since torch 2.11 cannot export anything once an operator that was used has been deleted.
LIBRARY = torch.library.Library("hotblocks_0a1b", "DEF")


def test_a_profile_gives_an_operator_what_it_calls_and_drops_its_hash():
    LIBRARY.define("convolution(Tensor x) -> Tensor")
    LIBRARY.impl("convolution", lambda x: x @ x, "CPU")
    x = torch.randn(8, 8)

    def step():
        torch.ops.hotblocks_0a1b.convolution(torch.ops.hotblocks_0a1b.convolution(x)).relu()
        return 1000.0

    found = profile_step(step, "cpu")
    assert {each["name"]: each["calls"] for each in found["operators"]} == {
        "hotblocks::convolution": 2,
        "aten::relu": 1,
    }
    assert found["kinds"]["matrix_products"] == 0 < found["kinds"]["convolutions"]
    assert sum(found["kinds"].values()) == pytest.approx(1000)


def test_operators_kinds():
    names = {
        "convolutions": "aten::conv2d mkldnn::_convolution_pointwise_",
        "matrix_products": "aten::addmm aten::baddbmm mkl::_mkl_linear mkldnn::_linear_pointwise hotblocks::linear",
        "attention": "aten::_scaled_dot_product_flash_attention_for_cpu hotblocks::attention",
        "normalisation": "aten::native_group_norm aten::rms_norm",
        "other_operators": "aten::upsample_bilinear2d prims::convert_element_type aten::cummax",
    }
    assert all(kind_of(name) == kind for kind, some in names.items() for name in some.split())


def test_kept_caches_are_for_one_case_and_one_whole_start(tmp_path):
    peers = ["onnx", "compile", "hotblocks"]
    first = KeptCaches(tmp_path, VAE, peers)
    for peer in peers:
        (first.folders[peer] / "built").touch()
    first.mark_filled("onnx")
    first.mark_filled("hotblocks")
    assert not first.reused
    assert KeptCaches(tmp_path, VAE, peers).reused == {"onnx", "hotblocks"}
    assert not (first.folders["compile"] / "built").exists()
    assert KeptCaches(tmp_path, replace(VAE, options={"mode": "lite"}), peers).reused == {"onnx"}
    assert not KeptCaches(tmp_path, replace(VAE, batch=2), peers).reused


@pytest.mark.slow
def test_a_second_run_with_kept_caches_has_no_cold_start(tmp_path):
    case = replace(VAE, options={"backend": "aoti"})
    first, second = (measuring.measure(case, "hotblocks", 1, print, keep_caches=tmp_path) for _ in range(2))
    cold, warm = first.rows[1], second.rows[1]
    assert (cold.cold_compiles, cold.warm_start_seconds, cold.matches_eager) == (1, None, True)
    assert (warm.warm_compiles, warm.warm_cache_hits, warm.cold_start_seconds) == (0, 1, None)
    assert "kept from an earlier run" in render(second)
