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
from phikernels.registry.tables import registry
from phikernels.tensors.base import assemble, sealed
from phikernels.torch.memory import crossing, devices

XPU = torch.device("xpu", 1)


@pytest.fixture
def accelerator(host_only, monkeypatch):
    """Stands in for the devices of a torch build that has some. Their DLPack type is oneAPI's."""
    state = types.SimpleNamespace(stream=types.SimpleNamespace(native_handle=41))
    monkeypatch.setattr(torch.accelerator, "current_stream", lambda device: state.stream)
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
            told.append(device)
            return contextlib.nullcontext()

    phi.register_place(Streamed())
    with devices.torch_stream(XPU):
        assert told == [(1, 41), 1]
    assert told[-1] == "restored"
    assert devices.device_at(phi.Place("acme:1")) == XPU


def test_a_place_that_takes_no_stream_needs_no_handle(accelerator, scratch_registry):
    phi.register_place(Plain())
    del accelerator.stream.native_handle
    with devices.torch_stream(XPU):
        assert devices.joined(registry.revision, XPU).place == "acme:1"


class Owned(np.ndarray):
    """A device's array over memory that torch has lent, as CuPy's are."""


class Lending(Plain):
    def empty(self, shape, dtype, device):
        address, owner = devices.Device(devices.HOST, self).allocate(shape, dtype)
        array = np.frombuffer((ctypes.c_char * owner.tensor.nbytes).from_address(address), dtype).view(Owned)
        self.owners = [*getattr(self, "owners", ()), owner]
        return array.reshape(shape)

    def copy(self, array, dtype, axes, device):
        copy = self.empty(array.shape, dtype, device)
        copy[...] = array
        return copy

    def unwrap(self, array):
        address = array.ctypes.data
        return address, next(each for each in self.owners if 0 <= address - each.tensor.data_ptr() < each.tensor.nbytes)


def test_a_result_in_lent_memory_is_torchs_own_tensor_but_only_once(host_only, scratch_registry):
    kind, place = phi.register_place(Lending()), phi.Place("acme:0")
    array = kind.empty((2, 3), np.dtype("bfloat16"), 0)
    array[...] = [[1], [2]]
    first, again, row = (crossing.to_torch(assemble(each, place)) for each in (array, array, array[1]))
    assert first is kind.owners[0].tensor and again is not first
    assert row.untyped_storage() is first.untyped_storage() and row.tolist() == [2, 2, 2]
    crossing.to_torch(sealed(assemble(array, place))).zero_()
    assert first.all()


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
        pt.graph_send_recv(x[:, None].expand(-1, 64), [0], [0], out_size=2**30)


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
