"""The benchmark of step caches compares like with like."""

import pytest

from hotblocks.bench import skipping
from hotblocks.bench.case import Case
from hotblocks.bench.workloads import WORKLOADS


@pytest.mark.parametrize("model", ["flux", "qwen_image"])
def test_every_cache_computes_the_same_steps(model):
    sizes = {"layers": 2, "model_width": 128, "height": 32, "width": 32, "text_tokens": 8}
    case = WORKLOADS[model].complete(Case(model=model, device="cpu", dtype="float32", **sizes))
    rows = skipping.compare(case, ["hotblocks", "hotblocks, extrapolating", "FirstBlockCache"], 1, compiled=False)
    assert [row["pattern"] for row in rows] == ["#..#.."] * 3
    assert all(row["matches"] for row in rows)
