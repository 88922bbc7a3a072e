"""The cells of docs/together.md that need two ranks. One start serves them all."""

import pytest
import torch
from marks import selected
from together import table
from together.cells import ON_RANKS
from together.check import why_not_on_cuda
from together.ranks import check_on_two_ranks


@pytest.fixture(scope="module")
def on_cpus(request, tmp_path_factory):
    return check_on_two_ranks(selected(request, "on_cpus", "cell"), tmp_path_factory.mktemp("matrix"))


@pytest.fixture(scope="module")
def on_gpus(request, tmp_path_factory):
    return check_on_two_ranks(selected(request, "on_gpus", "cell"), tmp_path_factory.mktemp("matrix"), "cuda", "auto")


@pytest.mark.slow
@pytest.mark.parametrize("cell", ON_RANKS, ids=str)
def test_a_cell_does_what_the_page_says(cell, on_cpus):
    assert on_cpus[cell].problems == []
    assert table.row(cell, on_cpus[cell]) in table.PAGE.read_text(), "run `make matrix`"


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
@pytest.mark.parametrize("cell", ON_RANKS, ids=str)
def test_a_cell_on_cuda(cell, on_gpus):
    if reason := why_not_on_cuda(cell):
        pytest.skip(reason)
    assert on_gpus[cell].problems == []
