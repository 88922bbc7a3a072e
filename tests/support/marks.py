"""Marks for a test or for one of its cases, and which cases they leave in a run."""

import pytest
import stand_in_gpu
import torch

needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has dropped TorchScript")


def slow(*values, codegen=False, **keywords):
    """A case that repeats what another one shows. `make test` leaves it out, and `make test-all` runs it."""
    return pytest.param(*values, marks=[pytest.mark.slow, *[pytest.mark.codegen] * codegen], **keywords)


def needs_a_real_gpu(for_what):
    """Ends a `gpu` test here on the stand-in, which has no values, NCCL or TensorRT. What came before has passed."""
    __tracebackhide__ = True
    if stand_in_gpu.IS_LOADED:
        pytest.skip(f"the rest needs a real GPU, for {for_what}")


def selected(request, fixture, parameter):
    """The values of `parameter` in this run's tests that use `fixture`, for one that does all their work at once."""
    users = [item for item in request.session.items if fixture in item.fixturenames]
    return list(dict.fromkeys(item.callspec.params[parameter] for item in users))
