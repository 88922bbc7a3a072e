"""What Torch-TensorRT is given. With no GPU, CUDA tensors are fake and its compiler is a stand-in."""

import contextlib
import sys
import types

import pytest
import torch
from marks import needs_a_real_gpu
from test_export import shallow, varied_calls
from tiny_pipelines import build, call_kwargs, pixels
from torch._subclasses.fake_tensor import FakeTensorMode
from toy_models import Stack, assert_matches, tokens, with_twin

import hotblocks
from hotblocks import HotblocksError
from hotblocks.accuracy import relative_rmse
from hotblocks.bundles.cutting import ModelExporter
from hotblocks.bundles.ranges import Range
from hotblocks.bundles.samples import from_example
from hotblocks.compiler import call
from hotblocks.compiler.backends import tensorrt
from hotblocks.compiler.backends.engines import Interface, as_program

pytestmark = pytest.mark.usefixtures("no_grad")
CUDA = torch.device("cuda", 0)


class Engine(torch.nn.Module):
    """As TorchTensorRTModule is made and called. Its "engine" takes two inputs and gives two outputs."""

    def __init__(self, serialized_engine, input_binding_names, output_binding_names):
        super().__init__()
        self.serialized_engine = serialized_engine
        self.input_binding_names, self.output_binding_names = input_binding_names, output_binding_names

    def forward(self, first, second):
        return first - second, first * second


@pytest.fixture
def library(monkeypatch):
    """It takes only keywords that torch_tensorrt 2.13 and 2.14 both declare."""
    fake = types.SimpleNamespace(given=[], result=lambda program: program.module())

    def make_input(*, dtype, shape=None, min_shape=None, opt_shape=None, max_shape=None):
        assert (shape is None) == all(each is not None for each in (min_shape, opt_shape, max_shape))
        return dtype, shape or (min_shape, opt_shape, max_shape)

    def compile(program, *, arg_inputs, device, truncate_double, require_full_compilation=False):
        fake.given.append((program, arg_inputs, device))
        return fake.result(program)

    fake.Input, fake.dynamo = make_input, types.SimpleNamespace(compile=compile)
    fake.runtime = types.SimpleNamespace(TorchTensorRTModule=Engine)
    monkeypatch.setitem(sys.modules, "torch_tensorrt", fake)
    return fake


def on_fake_gpu(model):
    for layer in model.modules():
        for name, weight in layer.named_parameters(recurse=False):
            fake = torch.empty(weight.shape, dtype=torch.float16, device=CUDA)
            setattr(layer, name, torch.nn.Parameter(fake, requires_grad=False))
    return model


def test_a_model_on_a_gpu_with_inputs_on_the_host_exports_on_one_device(library, monkeypatch, tmp_path):
    unet = shallow("sd").unet
    monkeypatch.setattr(call, "is_plain", lambda tensor: True)  # which fake tensors are not

    def stop(program):
        raise MemoryError

    library.result = stop
    with FakeTensorMode(allow_non_fake_inputs=True):
        on_fake_gpu(unet)
        example = torch.empty(1, 4, 16, 16), torch.empty(1), torch.empty(1, 1, 32)
        with pytest.raises(RuntimeError, match=r"two (different )?devices.*(cpu.*cuda:0|cuda:0.*cpu)"):
            torch.export.export(unet, tuple(tensor.half() for tensor in example))

        samples, _ = from_example(unet, example, {}, {"tokens": Range(1, 77)}, static=False)
        monkeypatch.setattr(ModelExporter, "_numbers", lambda _: {})  # which compares values
        with pytest.raises(MemoryError):
            ModelExporter("unet", unet, samples, "tensorrt", tmp_path).as_one_graph()

    [(program, inputs, device)] = library.given
    values = [node.meta.get("val") for node in program.graph.nodes]
    assert {value.device for value in values if isinstance(value, torch.Tensor)} == {device} == {CUDA}
    assert len(program.state_dict) == len(unet.state_dict())
    assert inputs == [
        (torch.float16, ([1, 4, 16, 16], [2, 4, 16, 16], [4, 4, 16, 16])),
        (torch.float32, ([1], [2], [4])),
        (torch.float16, ([1, 1, 32], [2, 77, 32], [4, 77, 32])),
    ]
    # Torch-TensorRT 2.13 reads an engine's ranges from the program, and takes a least size of 2 for 1.
    assert {(int(each.lower) <= 2, int(each.upper)) for each in program.range_constraints.values()} == {
        (True, 4),
        (True, 77),
    }


def test_optimize_gives_it_each_blocks_own_weights_at_one_size(library, monkeypatch):
    monkeypatch.setattr(tensorrt, "why_unusable", lambda device: None)
    model, twin = with_twin(Stack(), backend="tensorrt", strict=True)
    assert_matches(model(tokens()), twin(tokens()))
    assert [inputs for _, inputs, _ in library.given] == [[(torch.float32, [2, 5, 8])]] * 3
    for (program, _, _), block in zip(library.given, model.blocks, strict=True):
        assert {each.data_ptr() for each in program.state_dict.values()} == {w.data_ptr() for w in block.parameters()}


def test_a_saved_engine_keeps_its_order_of_inputs_and_outputs(library, monkeypatch, tmp_path):
    class Partitioned(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self._run_on_acc_0 = Engine(b"plan", ["c", "a"], ["output0", "output1"])

        def forward(self, a, unused, c):
            outputs = self._run_on_acc_0(c, a)
            return outputs[1], outputs[0]

    tracer = torch.fx.Tracer()
    tracer.is_leaf_module = lambda *_: True
    library.result = lambda _: torch.fx.GraphModule(module := Partitioned(), tracer.trace(module))
    monkeypatch.setattr(torch.cuda, "device", lambda _: contextlib.nullcontext())
    inputs = [tokens(seed=seed) for seed in range(3)]
    program = as_program(lambda given: (given[2] * given[0], given[2] - given[0]), inputs, {})
    tensorrt.write(program, Interface({"a": {}, "unused": {}, "c": {}}, ["product", "difference"]), tmp_path)
    assert (tmp_path / "model.engine").read_bytes() == b"plan"
    for got, want in zip(tensorrt.read(tmp_path, CUDA)(inputs), program.module()(*inputs), strict=True):
        assert torch.equal(got, want)


def test_it_says_what_it_needs():
    with pytest.raises(HotblocksError, match="needs an NVIDIA GPU, and the model is on cpu"):
        hotblocks.optimize(Stack(), backend="tensorrt")
    if reason := tensorrt.why_unusable(CUDA):
        assert "`pip install torch-tensorrt`" in reason


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["sd", "flux", "qwen_edit"])
def test_on_a_gpu(name, tmp_path):
    needs_a_real_gpu("TensorRT")
    pytest.importorskip("torch_tensorrt")
    pipe, sides = build(name).to(CUDA), (128, 384) if name == "qwen_edit" else (32, 64)
    calls = varied_calls(name)
    wanted = [torch.as_tensor(pixels(pipe(**call_kwargs(name, **each)))) for each in calls]
    bundle = hotblocks.export(pipe, tmp_path, backend="tensorrt", height=sides, width=sides)
    for options, count in (({"bundle": bundle}, len(calls)), ({"backend": "tensorrt", "strict": True}, 1)):
        hotblocks.optimize(pipe, **options)
        for each, want in zip(calls[:count], wanted, strict=False):
            got = torch.as_tensor(pixels(pipe(**call_kwargs(name, **each))))
            assert relative_rmse(got, want) < 1e-2  # TF32
