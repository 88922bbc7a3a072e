"""The stand-in driver itself: the other tests here rely on what it counts and refuses."""

import pytest
import torch
from stand_in_gpu import counted

pytestmark = pytest.mark.stand_in


def test_each_kind_of_work_is_counted():
    image, weight, on_host = (
        torch.empty(1, 8, 8, 8, device="cuda"),
        torch.empty(8, 8, 1, 1, device="cuda"),
        torch.ones(4),
    )
    pinned, _ = on_host.pin_memory(), image @ image
    with counted() as found:
        image.sin(), image @ image, torch.conv2d(image, weight), image.clone()
        on_host.cuda(), pinned.cuda(non_blocking=True), image.cpu()
    kinds = "torch_kernels matrix_products cudnn_kernels device_copies pageable_copies pinned_copies copies_to_host"
    assert found == {**dict.fromkeys(kinds.split(), 1), "waits": 2}


def test_copies_can_move_real_bytes(monkeypatch):
    values = torch.arange(1000.0)
    assert not values.cuda().cpu().any()
    monkeypatch.setenv("STAND_IN_KEEPS_BYTES", "1")
    assert torch.equal(values.cuda()[10:].clone().cpu(), values[10:])


def test_a_replay_on_freed_memory_is_noticed():
    source, target = (torch.empty(2**25, dtype=torch.uint8, device="cuda") for _ in range(2))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        target.copy_(source)
    with counted() as found:
        graph.replay()
        del source
        torch.cuda.empty_cache()
        graph.replay()
    assert (found["replayed_device_copies"], found["replays_on_freed_memory"]) == (2, 1)
