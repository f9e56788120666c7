"""Streams, memory pools, TF32 and CUDA graphs. With no GPU, stand-ins for torch's streams show what a place gets."""

import contextlib
import ctypes
import functools
import types

import numpy as np
import pytest
import torch
from bridge.support import attention, graph, sparse_tensor, strided_network, voxels, with_gradients
from torch.testing import assert_close

import phikernels as phi
import phikernels.torch as pt
from phikernels.core.host import Host
from phikernels.dispatcher import settings
from phikernels.torch import direct
from phikernels.torch.memory import crossing, devices

XPU = torch.device("xpu", 1)


class Stream:
    def __init__(self, handle):
        self.native_handle, self.awaited = handle, []

    def record_event(self):
        return f"event on {self.native_handle}"

    def wait_event(self, event):
        self.awaited.append(event)


@pytest.fixture
def accelerator(host_only, monkeypatch):
    """Stands in for the devices of a torch build that has some. Their DLPack type is oneAPI's."""
    state = types.SimpleNamespace(stream=Stream(41), entered=[])
    monkeypatch.setattr(torch.accelerator, "current_stream", lambda device: state.stream)
    monkeypatch.setattr(torch.accelerator, "device_index", lambda at: contextlib.nullcontext(state.entered.append(at)))
    monkeypatch.setattr(devices, "_dlpack_code", lambda device: 14)
    return state


class Plain(Host):
    name, aliases, dlpack_devices = "acme", ("xpu",), (14,)

    def device_of(self, array):
        return None


def test_any_place_gets_torchs_stream_and_allocator(accelerator, scratch_registry):
    told = []

    class Streamed(Plain):
        @contextlib.contextmanager
        def using_stream(self, device, handle):
            told.append((device, handle))
            yield
            told.append("restored")

        def using_allocator(self, device, allocate):
            told.append((device, allocate.args))
            return contextlib.nullcontext()

    phi.register_place(Streamed())
    with devices.torch_stream(XPU):
        assert (told, accelerator.entered) == ([(1, 41), (1, (XPU,))], [1])
    assert told[-1] == "restored"
    assert (devices.place_of(XPU), devices.device_at(devices.place_of(XPU))) == ("acme:1", XPU)


def test_a_place_that_takes_no_stream_needs_no_handle(accelerator, scratch_registry):
    phi.register_place(Plain())
    del accelerator.stream.native_handle
    with devices.torch_stream(XPU):
        assert accelerator.entered == [1]


def test_a_result_in_lent_memory_is_a_tensor_on_torchs_own_storage(host_only):
    address, storage = devices._allocate(devices.HOST, 12)
    array = np.frombuffer((ctypes.c_char * 12).from_address(address), "bfloat16").reshape(2, 3)
    array[...] = 7
    result = crossing.to_torch(phi.tensor(array))
    assert result.untyped_storage() is storage and result.tolist() == [[7] * 3] * 2
    del storage, result
    assert not devices._lent


def test_a_cached_index_makes_another_stream_wait_and_never_the_host(accelerator):
    first, written = accelerator.stream, devices.Written(XPU)
    written.wait()
    accelerator.stream = Stream(42)
    written.wait()
    assert (first.awaited, accelerator.stream.awaited) == ([], ["event on 41"])


@pytest.mark.parametrize(("precision", "expected"), [("ieee", False), ("tf32", True)])
def test_tf32_follows_torchs_flag_for_matrix_products(request, precision, expected):
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(functools.partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = precision
    assert devices.on_device(settings.current(), torch.device("cuda", 0)).tf32 is expected
    assert not devices.on_device(settings.current(), XPU).tf32


def test_a_look_up_is_refused_during_a_capture(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.raises(phi.InvalidArgumentError, match=r"cannot be captured in a CUDA graph; freeze the index"):
        devices.refuse_capture(torch.device("cuda", 0))


def test_integers_that_a_kernel_froze_reach_its_gradient_op_with_their_bounds(scratch_registry, monkeypatch):
    """So the gradient op need not read them, which on a device is a wait."""
    frozen, x = [], torch.tensor([[1.0, 2, 2]], device="cpu", requires_grad=True)

    @phi.register_kernel("mode", backend="cpu", dtypes=["float32"], override=True)
    def mode(ctx, x, *, axis, keepdim):
        frozen.append(ctx.frozen(x.data.argmax(axis), within=range(3)))
        return x.data.max(axis), frozen[0]

    # Calls on a device take the general route.
    monkeypatch.setattr(direct, "call", lambda *arguments: direct.NOT_DIRECT)
    values, indices = pt.mode(x)
    indices.zero_()
    monkeypatch.setattr(Host, "extremes", lambda self, array: pytest.fail("the indices were read"))
    assert torch.autograd.grad(values, x)[0].tolist() == [[0, 1, 0]]


@pytest.fixture
def on_gpu(device):
    if device != "cuda":
        pytest.skip("needs a GPU")


def test_a_side_stream_gives_the_same_results_and_leaves_cupys_stream_alone(on_gpu, cupy):
    model, scan, (x, edges) = strided_network(), voxels(), graph()

    def step():
        return with_gradients(model(sparse_tensor(*scan)).features, model[0].weight), attention(x, edges)

    side, expected = torch.cuda.Stream(), step()
    side.wait_stream(torch.cuda.current_stream())
    with cupy.cuda.Stream(non_blocking=True) as users, torch.cuda.stream(side):
        found = step()
        assert cupy.cuda.get_current_stream() == users
    side.synchronize()
    assert_close(found, expected)


def test_outputs_come_from_torchs_pool(on_gpu, cupy):
    x, pool = torch.ones(2**20), cupy.get_default_memory_pool()
    before = torch.cuda.memory_allocated(), pool.used_bytes()
    out = pt.relu(x)
    assert (torch.cuda.memory_allocated() - out.nbytes, pool.used_bytes()) == before
    with pytest.raises(torch.OutOfMemoryError):
        pt.graph_send_recv(x[:, None].expand(-1, 64), [0], [0], out_size=2**31 - 1)


def test_a_warm_call_on_frozen_indexes_is_captured_and_replayed(on_gpu):
    x, edges = graph()
    x, frozen, captured = x.detach(), list(map(pt.freeze, edges)), torch.cuda.CUDAGraph()
    pt.graph_send_recv(x, *frozen)
    with torch.cuda.graph(captured):
        out, _ = pt.graph_send_recv(x, *frozen)
        with pytest.raises(phi.InvalidArgumentError, match="cannot be captured in a CUDA graph"):
            pt.graph_send_recv(x, *edges)
    x.mul_(2)
    captured.replay()
    assert_close(out, pt.graph_send_recv(x, *edges)[0])
