"""A write to a weight takes effect or raises, however the writer got at its memory."""

import copy
import gc
import warnings
import weakref

import numpy as np
import pytest
import torch
from diffusers import UNet2DModel
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from tiny_pipelines import build, call_kwargs, pixels
from torch import nn
from toy_models import WIDTH, Block, Stack, assert_matches, tokens, with_twin

import hotblocks
from hotblocks import HotblocksError, HotblocksWarning, checksums
from hotblocks.compiler.binding import WeightWatch
from hotblocks.memory.streamed import StreamedTensor

pytestmark = [pytest.mark.usefixtures("no_grad"), pytest.mark.filterwarnings("error::hotblocks.HotblocksWarning")]

DEPTH = 6
HANDLES = {
    "parameter": lambda weight: weight,
    "data": lambda weight: weight.data,
    "view": lambda weight: weight[2:].t(),
    "numpy": lambda weight: weight.detach().numpy(),
    "asarray": lambda weight: np.asarray(weight.data[1:]),
    "numpy's dlpack": lambda weight: np.from_dlpack(weight.detach()),
    "torch's dlpack": lambda weight: torch.from_dlpack(weight.detach()),
    "storage": lambda weight: weight.data.untyped_storage(),
}
each_handle = pytest.mark.parametrize("take", HANDLES.values(), ids=HANDLES)


def write(handle, value=3.0):
    if isinstance(handle, torch.UntypedStorage):
        handle = torch.empty(0).set_(handle).view(WIDTH, WIDTH)
    handle[3, 4] = value


def weight_of(model):
    return model.blocks[3].linear.weight


def stream(model):
    return hotblocks.optimize(model, memory="1KiB", compile=False)


def stack_and_twin():
    return Stack(depth=DEPTH), Stack(depth=DEPTH)


@each_handle
def test_a_handle_from_before_streaming_writes_then_and_after_restore(take):
    model, twin = stack_and_twin()
    handles = take(weight_of(model)), take(weight_of(twin))
    for value, change in enumerate((stream, stream, hotblocks.restore, stream)):
        change(model)(tokens())
        for handle in handles:
            write(handle, value)
        assert torch.equal(weight_of(model), weight_of(twin))
        assert torch.equal(model(tokens()), twin(tokens()))


@each_handle
def test_a_handle_on_a_streamed_weight_writes_then_and_after_restore(take):
    model, twin = stack_and_twin()
    stream(model)(tokens())
    write(take(weight_of(model)), -1), write(take(weight_of(twin)), -1)
    assert torch.equal(model(tokens()), twin(tokens()))
    handles = take(weight_of(model)), take(weight_of(twin))
    for value, change in enumerate((stream, hotblocks.restore, stream)):
        change(model)(tokens())
        for handle in handles:
            write(handle, value)
        assert torch.equal(model(tokens()), twin(tokens()))


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([*HANDLES, *["stream", "restore", "write", "drop", "scale", "call"] * 2]), max_size=14))
def test_any_sequence_of_handles_writes_and_moves_matches_eager(steps):
    model, twin = stack_and_twin()
    handles = []
    for number, step in enumerate(steps):
        if step in HANDLES:
            handles.append([HANDLES[step](weight_of(each)) for each in (model, twin)])
        elif step in ("stream", "restore"):
            (stream if step == "stream" else hotblocks.restore)(model)
        elif step == "scale":
            weight_of(model).mul_(0.5), weight_of(twin).mul_(0.5)
        elif step == "call":
            assert torch.equal(model(tokens()), twin(tokens()))
        elif handles:
            [write(handle, number) for handle in (handles.pop(0) if step == "drop" else handles[number % len(handles)])]
    assert torch.equal(model(tokens()), twin(tokens()))
    for ours, theirs in handles:
        assert ours.tolist() == theirs.tolist()


def test_parameters_stay_the_same_objects_with_their_attributes():
    model = Stack(depth=DEPTH)
    before = list(model.parameters())
    before[0].note = "kept"
    for change, kind in ((stream, StreamedTensor), (hotblocks.restore, nn.Parameter)):
        assert all(
            new is old and type(new) is kind for new, old in zip(change(model).parameters(), before, strict=True)
        )
    assert vars(before[0]) == {"note": "kept"}


def test_an_optimizer_and_a_hook_from_before_streaming_work_after_restore():
    model, twin = stack_and_twin()
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (model, twin)]
    for each in (model, twin):
        weight_of(each).register_hook(lambda gradient: 2 * gradient)
    hotblocks.restore(stream(model))
    for each, optimizer in zip((model, twin), optimizers, strict=True):
        with torch.enable_grad():
            each(tokens()).square().mean().backward()
        optimizer.step()
    assert torch.equal(model(tokens()), twin(tokens()))


def test_a_weight_that_two_models_share_stays_shared_when_one_streams():
    model, other = stack_and_twin()
    other.blocks[3].linear.weight = weight_of(model)
    hotblocks.optimize(other, backend="eager")(tokens())
    weight_of(stream(model)).mul_(2)
    with pytest.warns(HotblocksWarning, match="linear.weight is a StreamedTensor"):
        assert_matches(other(tokens()), model(tokens()))


def test_a_tensor_that_was_assigned_as_data_stays_the_weight():
    model, twin = stack_and_twin()
    stream(model)
    for each in (model, twin):
        weight_of(each).data = given = torch.eye(WIDTH)
        each(tokens())
        write(given)
    assert torch.equal(model(tokens()), twin(tokens()))


def test_data_that_could_not_stay_the_weight_is_refused():
    model, twin = stack_and_twin()
    stream(model)
    for part in (torch.eye(2 * WIDTH)[::2, ::2], model.blocks[2].linear.weight.data[:1].expand(WIDTH, -1)):
        with pytest.raises(HotblocksError, match=r"Assign a \.clone"):
            weight_of(model).data = part
    assert torch.equal(model(tokens()), twin(tokens()))


@pytest.mark.parametrize("is_early", [False, True])
def test_the_array_that_a_weight_was_made_from_stays_the_weight(is_early):
    model, twin = stack_and_twin()
    array = np.eye(WIDTH, dtype=np.float32)
    with pytest.warns(HotblocksWarning, match="from_numpy"):
        for each in (model if is_early else stream(model), twin):
            weight_of(each).data = torch.from_numpy(array)
        for value, change in enumerate((stream, hotblocks.restore, stream)):
            change(model)(tokens())
            write(array, value + 1)
            assert torch.equal(model(tokens()), twin(tokens()))


def test_memory_is_shared_only_while_it_is_held():
    model = Stack(depth=DEPTH)
    state = model.state_dict()
    memory = [weakref.ref(weight.untyped_storage()) for weight in state.values()]
    stream(model)
    del state
    model(tokens())
    assert not any(reference() for reference in memory)
    assert weight_of(model).detach().numpy().any()
    assert weight_of(model).cell.shared is None


def test_weights_side_by_side_in_one_storage_let_it_go():
    model = Stack(depth=DEPTH)
    nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(model.parameters()), model.parameters())
    memory = weakref.ref(weight_of(model).untyped_storage())
    stream(model)
    assert memory() is None
    assert torch.equal(model(tokens()), Stack(depth=DEPTH)(tokens()))


@pytest.mark.parametrize(("save", "load"), [(save_file, load_file), (torch.save, torch.load)])
def test_weights_from_a_file_are_not_held(tmp_path, save, load):
    save(Stack(depth=DEPTH).state_dict(), tmp_path / "weights")
    model = Stack(depth=DEPTH, seed=1)
    model.load_state_dict(load(tmp_path / "weights"), assign=True)
    assert all(weight.cell.shared is None for weight in stream(model).parameters())


@pytest.mark.parametrize(
    "attempt",
    [
        lambda weight: weight.data.apply_(lambda _: 0),
        lambda weight: weight.untyped_storage().fill_(0),
        lambda weight: [setattr(plain := torch.zeros(1), "data", weight.data), plain + 1],
        lambda weight: torch.from_dlpack(torch.utils.dlpack.to_dlpack(weight.data)).zero_(),
    ],
)
def test_a_write_that_needs_a_streamed_weights_address_raises(attempt):
    model = stream(Stack(depth=DEPTH))
    with pytest.raises(RuntimeError):
        attempt(weight_of(model))
    assert torch.equal(model(tokens()), Stack(depth=DEPTH)(tokens()))


class DecaysUnseen(Block):
    def forward(self, x):
        self.linear.weight.data[2].mul_(0.5)
        return super().forward(x)


def test_a_block_or_a_hook_that_writes_through_data_during_its_call_keeps_it():
    model, twin = with_twin(Stack(DecaysUnseen, DEPTH), memory="1KiB", compile=False)
    assert all(torch.equal(model(tokens()), twin(tokens())) for _ in range(3))
    layers = nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(DEPTH))).eval()
    layers[2][0].register_forward_hook(lambda layer, *_: write(layer.weight.detach().numpy()))
    model, twin = with_twin(layers, memory="700B", compile=False)
    assert all(torch.equal(model(tokens()), twin(tokens())) for _ in range(3))


@pytest.mark.parametrize("compiles", [False, True])
def test_a_weight_that_a_hook_keeps_stays_the_models_and_a_view_is_refused(compiles):
    warnings.filterwarnings("ignore", ".*a forward hook on")
    model, twin = with_twin(Stack(depth=DEPTH), memory="1KiB", compile=compiles)
    kept = []
    for each in (model, twin):
        with each.blocks[3].linear.register_forward_hook(lambda layer, *_: kept.append(layer.weight)):
            each(tokens())
    for weight in kept:
        weight.mul_(2)
    assert_matches(model(tokens()), twin(tokens()))
    hook = model.blocks[3].linear.register_forward_hook(lambda layer, *_: kept.append(layer.weight.data))
    with hook, pytest.raises(HotblocksError, match="keeps a view of a streamed weight"):
        model(tokens())
    kept[-1].zero_()
    assert_matches(model(tokens()), twin(tokens()))


def test_a_weight_with_gaps_streams_unless_its_memory_is_held():
    model, twin = stack_and_twin()
    for each in (model, twin):
        whole = torch.arange(2.0 * WIDTH**2).view(WIDTH, -1).cos()
        weight_of(each).data, each.blocks[4].linear.weight.data = whole.chunk(2, dim=1)
    held = weight_of(model).data
    with pytest.raises(HotblocksError, match="has gaps"):
        stream(model)
    del held
    assert_matches(stream(model)(tokens()), twin(tokens()))


def test_a_state_dict_from_before_a_pipeline_streams_is_still_its_weights():
    pipe = build("flux")
    twin = copy.deepcopy(pipe)
    states = [each.transformer.state_dict() for each in (pipe, twin)]
    hotblocks.optimize(pipe, memory=sum(weight.nbytes for weight in states[0].values()) * 3 // 4, compile=False)
    before = pixels(pipe(**call_kwargs("flux")))
    assert isinstance(pipe.transformer.transformer_blocks[0].attn.to_v.weight, StreamedTensor)
    for state in states:
        state["transformer_blocks.0.attn.to_v.weight"][1].add_(1)
    got, want = (pixels(each(**call_kwargs("flux"))) for each in (pipe, twin))
    assert np.array_equal(got, want) and not np.array_equal(got, before)


# Quantised


def quantised(model, **options):
    return hotblocks.optimize(model, quantize="int8", compile=False, **options)


@each_handle
@pytest.mark.parametrize("streams", [False, True])
def test_a_write_to_a_weight_from_before_quantising_raises(take, streams):
    model = stream(Stack(depth=DEPTH)) if streams else Stack(depth=DEPTH)
    handle = take(weight_of(model))
    before = quantised(model)(tokens())
    with pytest.raises(HotblocksError, match="before quantising"):
        write(handle)
        model(tokens())
    assert torch.equal(model(tokens()), before)


def test_a_quantised_model_looks_only_at_what_is_still_held():
    model = Stack()
    state = model.state_dict()
    quantised(model)(tokens())
    assert torch.equal(copy.deepcopy(model)(tokens()), model(tokens()))
    del state
    model(tokens())
    assert not any(layer._forward_pre_hooks for each in (model, quantised(Stack())) for layer in each.modules())


def test_a_direct_call_of_a_compiled_block_reports_a_write_from_before_quantising():
    model = Stack(depth=DEPTH)
    handle = weight_of(model).data
    hotblocks.optimize(model, quantize="int8", backend="eager", strict=True)(tokens())
    write(handle)
    with pytest.raises(HotblocksError, match=r"blocks\.3\.linear\.weight was written to"):
        model.blocks[3](tokens())


def test_a_write_to_the_array_that_a_quantised_weight_was_made_from_raises():
    model, array = Stack(depth=DEPTH), np.eye(WIDTH, dtype=np.float32)
    weight_of(model).data = torch.from_numpy(array)
    with pytest.warns(HotblocksWarning, match="from_numpy"):
        quantised(model)(tokens())
    write(array)
    with pytest.raises(HotblocksError, match="before quantising"):
        model(tokens())


def test_a_quantised_weights_storage_takes_no_write():
    storage = weight_of(quantised(Stack(depth=DEPTH))).untyped_storage()
    assert storage.nbytes() == 4 * WIDTH**2
    for attempt in (lambda: storage.fill_(0), lambda: storage.__setitem__(0, 1)):
        with pytest.raises(HotblocksError, match="before quantising"):
            attempt()
    with pytest.raises(TypeError):
        torch.empty(0).set_(storage)


@pytest.mark.parametrize("name", ["data", "view", "numpy", "asarray", "numpy's dlpack", "torch's dlpack"])
def test_a_write_to_a_quantised_weight_raises(name):
    model = quantised(Stack(depth=DEPTH))
    with pytest.raises((HotblocksError, ValueError, BufferError), match=r"quantised|read-only"):
        write(HANDLES[name](weight_of(model)))


# Under an engine, which has a copy


@each_handle
@pytest.mark.parametrize("is_early", [False, True])
def test_the_watch_sees_one_element_written_through_any_handle(take, is_early):
    weight = nn.Parameter(torch.zeros(WIDTH, WIDTH))
    handle = take(weight) if is_early else None
    watches = WeightWatch([weight]), WeightWatch([weight])
    assert all(watch.holds_for([weight]) for watch in watches * 2)
    write(take(weight) if handle is None else handle)
    del handle
    assert not any(watch.holds_for([weight]) for watch in watches * 2)


def test_the_watch_sees_data_that_is_exchanged_or_transposed():
    weights = [torch.rand(4, 4), torch.rand(4, 4)]
    watch = WeightWatch(weights)
    weights[0].data, weights[1].data = weights[1].data, weights[0].data
    assert not watch.holds_for(weights)
    watch = WeightWatch(weights)
    weights[0].data = weights[0].data.t()
    assert not watch.holds_for(weights)


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 40_000), st.integers(0, 3), st.data())
def test_a_checksum_changes_with_any_bit_or_exchange(count, offset, data):
    memory = torch.randint(256, [offset + count], dtype=torch.uint8, generator=torch.Generator().manual_seed(0))[
        offset:
    ]
    before, (one, other) = checksums.checksum(memory), (data.draw(st.integers(0, count - 1)) for _ in range(2))
    assert checksums.checksum(memory.clone()) == before
    flipped, exchanged = memory.clone(), memory.clone()
    flipped[one] ^= 1 << data.draw(st.integers(0, 7))
    exchanged[[one, other]] = memory[[other, one]]
    assert checksums.checksum(flipped) != before
    assert (checksums.checksum(exchanged) == before) == torch.equal(exchanged, memory)


def test_a_checksum_sees_signs_that_would_cancel_in_a_sum_and_is_the_same_by_torch():
    weight = torch.rand(128, 128)
    before = checksums.checksum(weight)
    weight[:, 1].neg_()
    assert checksums.checksum(weight) != before
    rows = weight.view(torch.uint8).view(4, -1)
    assert np.array_equal(checksums._sums_on_device(rows), checksums._sums_on_host(rows))


@pytest.mark.parametrize("backend", ["onnx", pytest.param("openvino", marks=pytest.mark.slow)])
def test_an_engine_reads_a_loaded_models_weights_again_only_after_a_write(backend, tmp_path, monkeypatch):
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "mid_block_type": None}
    sizes = {"block_out_channels": [8], "norm_num_groups": 2, "layers_per_block": 0}
    UNet2DModel(**blocks, **sizes).save_pretrained(tmp_path)
    model, twin = (UNet2DModel.from_pretrained(tmp_path) for _ in range(2))
    call = torch.rand(1, 3, 8, 8), torch.tensor(3)
    hotblocks.optimize(model, backend=backend, strict=True)(*call)
    gc.collect()
    model(*call)
    with monkeypatch.context() as patch:
        patch.setattr(checksums, "checksum", lambda _: pytest.fail("read a weight"))
        before = model(*call).sample
    for each in (model, twin):
        each.conv_out.weight.data[1, 2, 0, 1] += 1
    assert_matches(model(*call).sample, twin(*call).sample)
    assert not torch.allclose(model(*call).sample, before, atol=1e-3)
