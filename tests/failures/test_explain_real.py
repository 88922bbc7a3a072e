"""Failures of the installed torch itself, so that a new wording shows here. Where it is cheap, the fix is tried too."""

import logging
import traceback

import pytest
import torch
from accelerate import cpu_offload, cpu_offload_with_hook
from torch import nn
from torch._inductor import config as inductor_config
from torch._inductor import cpp_builder
from torch._subclasses import FakeTensorMode
from torch.export import Dim

import hotblocks
from hotblocks.failures.explaining import explain_error


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


def whole(function):
    return torch.compile(function, fullgraph=True, backend="eager")


def finding_of(function, *args, **kwargs):
    with pytest.raises(Exception) as caught:
        function(*args, **kwargs)
    finding = explain_error(caught.value)
    one_line = " ".join("".join(traceback.format_exception(caught.value)).split())
    assert [f.kind for f in hotblocks.explain(one_line).findings] == ([finding.kind] if finding else [])
    return finding


class Runs(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def branches(x):
    return x if x.sum() > 0 else -x


def test_a_break_under_fullgraph():
    def talks(x):
        print("step")
        return x + 1

    finding = finding_of(whole(talks), torch.ones(2))
    assert (finding.kind, finding.frame.file) == ("graph-break-fullgraph", __file__)
    assert finding.frame.source == 'print("step")'


def test_a_branch_on_values_and_its_fix():
    x = torch.ones(2)
    for finding in (finding_of(whole(branches), x), finding_of(torch.export.export, Runs(branches), (x,))):
        assert (finding.kind, finding.frame.function) == ("data-dependent-shape", "branches")
    assert whole(lambda x: torch.where(x.sum() > 0, x, -x))(x).equal(x)


def test_the_recompile_limit_as_a_warning_and_as_an_error(caplog):
    def run(**options):
        scaled = torch.compile(lambda x, name: x * len(name), backend="eager", **options)
        for name in ("a", "bb", "ccc"):
            scaled(torch.ones(2), name)

    logger = logging.getLogger("torch._dynamo.convert_frame")
    logger.addHandler(caplog.handler)
    try:
        with torch._dynamo.config.patch(recompile_limit=2):
            run()
            [warning] = hotblocks.explain(caplog.text).findings
            torch.compiler.reset()
            assert finding_of(run, fullgraph=True).kind == "recompile-limit"
    finally:
        logger.removeHandler(caplog.handler)
    assert (warning.kind, warning.severity, warning.frame.file) == ("recompile-limit", "warning", __file__)
    assert "name ==" in warning.detail


def test_a_range_that_the_model_does_not_allow_and_its_fix():
    model, inputs = Runs(lambda x: x.view(x.shape[0] // 8, 8)), (torch.ones(32),)
    for dim in (Dim("h", min=16, max=128), Dim("h", min=64, max=128)):
        assert finding_of(torch.export.export, model, inputs, dynamic_shapes=({0: dim},)).kind == "export-constraint"
    for dim in (8 * Dim("h", min=2, max=16), Dim.AUTO):
        program = torch.export.export(model, inputs, dynamic_shapes=({0: dim},))
        assert program.module()(torch.ones(48)).shape == (6, 8)


def test_no_compiler():
    with inductor_config.patch({"cpp.cxx": ("no-such-compiler",)}):
        assert finding_of(cpp_builder.get_cpp_compiler).kind == "missing-compiler"


def test_the_wrappers_keys_and_their_fix():
    model = nn.Linear(2, 2)
    state = whole(model).state_dict()
    assert finding_of(model.load_state_dict, state).kind == "orig-mod-prefix"
    model.load_state_dict({k.replace("_orig_mod.", ""): v for k, v in state.items()})
    model.compile(backend="eager")
    assert list(model.state_dict()) == ["weight", "bias"]


def test_two_devices_in_export():
    with FakeTensorMode():
        x, table = torch.ones(2, device="cuda"), torch.ones(2)
    assert (
        finding_of(torch.export.export, Runs(lambda pair: pair[0] + pair[1]), ((x, table),)).kind == "device-mismatch"
    )


def test_an_offload_hook_under_fullgraph_and_its_fix():
    model = cpu_offload(nn.Sequential(nn.Linear(2, 2)), torch.device("cpu"))
    assert finding_of(whole(Runs(model)), torch.ones(2)).kind == "offload-hook-traced"
    block = nn.Sequential(nn.Linear(2, 2))
    expected = block(torch.ones(2))
    block.forward = whole(block.forward)
    cpu_offload_with_hook(block, "cpu")
    assert block(torch.ones(2)).equal(expected)


def test_a_weak_reference_to_a_compiled_weight():
    model = nn.Linear(2, 2)
    with torch.no_grad():
        # With its own back ends, a recent torch drops the references.
        torch.compile(Runs(model), backend=lambda graph, _: graph.forward)(torch.ones(2))
    other = nn.Parameter(torch.zeros(2, 2))
    assert finding_of(torch.utils.swap_tensors, model.weight, other).kind == "swap-weakref"


def test_a_patch_that_no_longer_fits(monkeypatch):
    def keeps_up(*args, **kwargs):
        return kwargs["gone"]

    monkeypatch.setattr("torch._dynamo.output_graph.lazy_format_graph_code", keeps_up)
    assert finding_of(whole(torch.sin), torch.ones(2)).kind == "patched-internals"


def test_an_ordinary_mistake_in_compiled_code_is_no_compile_fault():
    assert finding_of(whole(lambda x: x @ torch.ones(3, 3)), torch.ones(2, 2)) is None


def test_our_own_warning_and_error(no_grad):
    x = torch.ones(2)
    with pytest.warns(hotblocks.HotblocksWarning) as caught:
        hotblocks.optimize(Runs(branches), backend="eager")(x)
    assert hotblocks.explain(str(caught[0].message)).findings[0].kind == "data-dependent-shape"
    finding = finding_of(hotblocks.optimize(Runs(branches), backend="eager", strict=True), x)
    assert (finding.kind, finding.frame.function) == ("data-dependent-shape", "branches")
