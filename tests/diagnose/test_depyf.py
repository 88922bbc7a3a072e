import ast
import bdb
import uuid

import pytest
import tiny_pipelines
import torch
import toy_models
from inspected import compiled, counted, debugger, dump, folder, fresh_dynamo, line_with, report_in  # noqa: F401

import hotblocks
from hotblocks import HotblocksError, depyf

# ruff: noqa: F811


def toy_example(a, b):
    x = a / (torch.abs(a) + 1)
    if b.sum() < 0:
        b = b * -1
    return x * b


def loss_of(x):
    return (x.sin() * 3).sum()


def kinds(report, number=0):
    return [file["kind"] for file in report["compiles"][number]["files"]]


def test_a_branch_on_a_value_called_a_hundred_times(folder):
    torch.manual_seed(0)
    function, calls = compiled(toy_example), [(torch.randn(10), torch.randn(10)) for _ in range(100)]
    with depyf.prepare_debug(str(folder)):
        results = [function(*call) for call in calls]
    assert all(torch.equal(result, toy_example(*call)) for result, call in zip(results, calls, strict=True))
    assert report_in(folder)["counts"] == {"graphs": 3, "graph_breaks": 1, "recompiles": 0, "eager": 0}
    assert len(list(folder.glob("__compiled_fn_*.py"))) == 3
    for file in folder.glob("*.py"):
        ast.parse(file.read_text())
    full = (folder / "full_code_for_toy_example_0.py").read_text()
    assert "if b.sum() < 0:" in full
    assert "check_tensor(L['a']" in full

    # The dumped rewrite and its dumped resume functions, with only the graph taken from Dynamo.
    scope = {name: value for name, value in globals().items() if not name.startswith("__resume_at")}
    exec((folder / "__transformed_code_0_for_toy_example.py").read_text(), scope)
    for call, result in zip(calls, results, strict=True):
        assert torch.equal(scope["__transformed_code_0_for_toy_example"](*call), result)


def test_resume_functions_of_a_closure_are_dumped(folder):
    gain = 7

    def closure(x):
        return x * gain if x.sum() > 0 else x - gain

    with depyf.prepare_debug(folder):
        compiled(closure)(torch.ones(2))
    text = dump(folder, report_in(folder), "rewritten").read_text()
    assert "x * gain" in text
    assert "x - gain" in text


@pytest.mark.codegen
def test_a_backward_pass_with_real_kernels_cold_then_warm(folder):
    def run():
        x = torch.arange(4.0, requires_grad=True)
        function(x).backward()
        return x.grad

    function = torch.compile(loss_of)
    with torch.compiler.config.patch(cache_key_tag=uuid.uuid4().hex):
        with depyf.prepare_debug(folder):
            cold = counted(run)
        cold_report = report_in(folder)
        plain = counted(run)
        with depyf.prepare_debug(folder):
            warm = counted(run)
    report = report_in(folder)
    for result, counts in (cold, warm):
        assert torch.equal(result, plain[0])
        assert counts == plain[1]
    for one, outcome in ((cold_report, "compiled"), (report, "cached")):
        assert one["compiles"][0]["outcome"] == outcome
        assert set(kinds(one)) == {
            "source", "rewritten", "captured_graph", "forward_graph", "backward_graph", "kernels", "backward_kernels"
        }  # fmt: skip
    assert "kernels" in {span["phase"] for span in cold_report["compiles"][0]["spans"]}

    kernels = [dump(folder, report, kind) for kind in ("kernels", "backward_kernels")]
    stops = [(file, line_with(file, "empty_strided_cpu((")) for file in kernels]
    with debugger(*(f"break {file}:{line}" for file, line in stops), *["continue"] * 3) as printed, depyf.debug():
        assert torch.equal(run(), plain[0])
    assert all(f"> {file}({line})call()" in printed.getvalue() for file, line in stops)

    graph = dump(folder, report, "captured_graph")
    line = line_with(graph, "* 3")
    with debugger(f"break {graph}:{line}", "continue", "p sin.shape", "continue") as printed, depyf.debug():
        torch.testing.assert_close(run(), plain[0])
    assert f"> {graph}({line})forward()" in printed.getvalue()
    assert "torch.Size([4])" in printed.getvalue()
    assert "Compiled" in type(function(torch.ones(4, requires_grad=True)).grad_fn).__name__


def test_a_breakpoint_from_the_last_run_needs_no_debug_block(folder, store, no_grad):
    model, twin = toy_models.with_twin(toy_models.Stack(depth=2))
    graph = folder / "__compiled_fn_Block_0.captured_graph.py"
    bdb.Breakpoint(str(graph), 1)  # pdb itself starts only afterwards, since compiling under it is slow
    with hotblocks.inspect(folder):
        model(toy_models.tokens())
        line = line_with(graph, "aten.tanh")
        with debugger(f"break {graph}:{line}", *["continue"] * 3) as printed:
            breakpoint()
            toy_models.assert_matches(model(toy_models.tokens()), twin(toy_models.tokens()))
    assert printed.getvalue().count(f"> {graph}({line})forward()") == 2


@pytest.mark.slow
def test_a_pipeline_under_torch_compile(folder):
    pipe = tiny_pipelines.build("flux")
    expected = tiny_pipelines.pixels(pipe(**tiny_pipelines.call_kwargs("flux")))
    pipe.transformer = compiled(pipe.transformer)
    with depyf.prepare_debug(folder):
        result = tiny_pipelines.pixels(pipe(**tiny_pipelines.call_kwargs("flux")))
    toy_models.assert_matches(result, expected)
    report = report_in(folder)
    assert report["compiles"][0]["name"].startswith("FluxTransformer2DModel.")
    assert "scaled_dot_product_attention" in dump(folder, report, "captured_graph").read_text()
    assert "DISASSEMBLY" not in dump(folder, report, "rewritten").read_text()
    assert (folder / "index.html").stat().st_size < 500_000


def test_a_pipeline_under_hotblocks_stops_in_a_block(folder, store):
    pipe = tiny_pipelines.build("flux")
    expected = tiny_pipelines.pixels(pipe(**tiny_pipelines.call_kwargs("flux")))
    hotblocks.optimize(pipe.transformer, backend="eager")
    with depyf.prepare_debug(folder):
        toy_models.assert_matches(tiny_pipelines.pixels(pipe(**tiny_pipelines.call_kwargs("flux"))), expected)
    report = report_in(folder)
    assert report["problems"] == []
    assert [graph["name"].split()[0] for graph in report["compiles"]] == [
        "FluxTransformerBlock",
        "FluxSingleTransformerBlock",
    ]
    assert "encoder_hidden_states" in dump(folder, report, "source").read_text()
    graph = dump(folder, report, "captured_graph")
    line = line_with(graph, "scaled_dot_product_attention")
    with debugger(f"break {graph}:{line}", "continue", "disable 1", "continue") as printed, depyf.debug():
        toy_models.assert_matches(tiny_pipelines.pixels(pipe(**tiny_pipelines.call_kwargs("flux"))), expected)
    assert f"> {graph}({line})forward()" in printed.getvalue()


@pytest.mark.codegen
@pytest.mark.slow
def test_a_block_shows_the_kernels_of_aotinductor(folder, store, no_grad):
    model, twin = toy_models.with_twin(toy_models.Stack(), backend="aoti")
    with depyf.prepare_debug(folder):
        toy_models.assert_matches(model(toy_models.tokens()), twin(toy_models.tokens()))
    report = report_in(folder)
    assert 'extern "C"' in dump(folder, report, "kernels").read_text()
    assert "run_impl" in dump(folder, report, "wrapper").read_text()


@pytest.mark.parametrize("given", [toy_example, toy_example.__code__, compiled(toy_example)])
def test_decompile_gives_source_that_does_the_same(given):
    scope = {"torch": torch}
    exec(depyf.decompile(given), scope)
    for b in (torch.ones(3), -torch.ones(3)):
        assert torch.equal(scope["toy_example"](b + 3, b), toy_example(b + 3, b))


def test_what_is_not_supported_is_refused_by_name(folder, monkeypatch):
    monkeypatch.setattr(depyf, "_prepared", [])
    with pytest.raises(HotblocksError, match="prepare_debug"), depyf.debug():
        pass
    with pytest.raises(HotblocksError, match="log_bytecode"), depyf.prepare_debug(folder, log_bytecode=True):
        pass
    with pytest.raises(HotblocksError, match="no bytecode"):
        depyf.decompile(len)
