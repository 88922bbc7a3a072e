"""Loading through pinned buffers, on the simulated device."""

import pytest
import torch
from simulated_gpu import SimulatedStreams

from hotblocks.memory import uploads
from hotblocks.memory.sources import MemorySource
from hotblocks.memory.streams import STREAMS


@pytest.mark.parametrize("most_pinned", [None, 0])
@pytest.mark.parametrize("wait", [None, "compute_waits", "copies_wait", "host_waits"])
def test_every_value_arrives_and_each_wait_is_needed(monkeypatch, wait, most_pinned):
    streams = SimulatedStreams("cpu", deaf_to=wait, most_pinned=most_pinned)
    monkeypatch.setitem(STREAMS, "cpu", lambda device: streams)
    monkeypatch.setattr(uploads, "_STAGE_BYTES", 1024)
    monkeypatch.setattr(uploads, "_BYTES_A_READ", 200)
    memory, notes, arrived = torch.empty(2000), [], []
    with uploads.uploading(notes.append) as upload:
        for count in (3, 0, 2000, 1, 256, 700):
            values = torch.randn(count)
            upload(MemorySource(values), memory[:count])  # as the allocator gives out memory that was just in use
            streams.mark_compute()
            arrived.append(torch.equal(memory[:count], values))
    assert all(arrived) == (wait is None)
    assert len(notes) == (most_pinned == 0)
    assert wait or streams.host_passed == len(streams.copies) - 1
