import array

import numpy as np
import pytest
from core.mocks import X, register

import phikernels as phi

pytestmark = pytest.mark.usefixtures("scale")


def sgd_kernel(ctx, param, grad, *, rate):
    # One element at a time, so that a gradient that overlaps the parameter would be read after it has changed.
    for at in np.ndindex(param.data.shape):
        param.data[at] -= rate * grad.data[at]
    return param


@pytest.fixture
def sgd():
    @phi.define_op("acme.sgd_", outputs=("param",), mutates=("param",), grad="acme.sgd_grad")
    def sgd_(param: phi.Meta, grad: phi.Meta, *, rate: phi.Scalar) -> phi.Meta:
        return param

    register(sgd_kernel, op="acme.sgd_")
    return sgd_


def test_the_caller_gets_its_own_tensor_back(sgd):
    param = phi.tensor(X.copy())
    for expected in ([0, 0], [-1, -2]):
        assert sgd(param, X, rate=1) is param
        assert param.numpy().tolist() == expected


@pytest.mark.parametrize("dtype", ["f4", ">f4"])
def test_a_strided_or_byte_swapped_array_gets_the_new_values(sgd, dtype):
    memory = np.full(4, 10, dtype)
    for _ in range(2):
        sgd(memory[::2], X, rate=1)
    assert memory.tolist() == [8, 10, 6, 10]


@pytest.mark.parametrize("wanted", [phi.Arg(dtype="float64"), phi.Arg(layout="nhwc"), phi.Arg(strided=True)])
def test_a_converted_argument_is_converted_back(sgd, wanted):
    register(sgd_kernel, op="acme.sgd_", inputs={"param": wanted, "grad": wanted}, override=True)
    memory, grad = np.zeros((1, 2, 3, 8), "f4"), np.arange(24, dtype="f4").reshape(1, 2, 3, 4)
    out = sgd(phi.tensor(memory[..., ::2], layout="nchw"), phi.tensor(grad, layout="nchw"), rate=-1)
    assert np.array_equal(memory[..., ::2], grad) and np.shares_memory(out.data, memory)
    assert not memory[..., 1::2].any()


def test_a_fallback_writes_back_to_the_device(sgd, device):
    param = phi.tensor(X, place="mock:1")
    with phi.options(fallback="allow"):
        assert sgd(param, X, rate=2) is param
    assert param.numpy().tolist() == [-1, -2]


def test_a_device_that_cannot_take_the_result_says_so(sgd, device, monkeypatch):
    monkeypatch.delattr(type(device), "assign")
    with phi.options(fallback="allow"), pytest.raises(phi.InvalidArgumentError, match="does not implement `assign`"):
        sgd(phi.tensor(X, place="mock"), X, rate=2)


def test_a_kernel_that_returns_new_memory_still_updates_the_caller(sgd):
    register(lambda ctx, param, grad, *, rate: param.data - rate * grad.data, op="acme.sgd_", override=True)
    param = X.copy()
    sgd(param, X, rate=3)
    assert param.tolist() == [-2, -4]


def test_an_overlapping_argument_is_read_as_it_was(sgd):
    memory = np.array([1, 2, 4], np.float32)
    sgd(memory[1:], memory[:-1], rate=1)
    assert memory.tolist() == [1, 1, 2]


def read_only():
    array = X.copy()
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("param", "reason"),
    [
        (phi.tensor(X).freeze(), "frozen"),
        (read_only(), "read-only"),
        (np.lib.stride_tricks.as_strided(X.copy(), (2,), (0,)), "a sliding or broadcast view"),
        (np.lib.stride_tricks.sliding_window_view(np.ones(3, "f4"), 2, writeable=True), "a sliding"),
        (list(X), "list has no memory"),
    ],
)
def test_an_argument_that_cannot_be_written_is_refused(sgd, param, reason):
    with pytest.raises(phi.InvalidArgumentError, match=f"^acme.sgd_: param is written in place, but .*{reason}"):
        sgd(param, X, rate=1)


def test_a_list_is_written_member_by_member_and_its_members_may_not_overlap():
    @phi.define_op("acme.clear_", outputs=("count",), mutates="xs")
    def clear_(xs: list[phi.Meta]) -> phi.Meta:
        return phi.Meta((), "int64")

    register(lambda ctx, xs: np.int64(len([x.data.fill(0) for x in xs])), op="acme.clear_")
    memory = np.ones(6, np.float32)
    assert clear_([memory[:2], memory[2::2]]).numpy() == 2
    assert memory.tolist() == [0, 0, 0, 1, 0, 1]
    with pytest.raises(phi.InvalidArgumentError, match=r"xs\[0\] and xs\[1\] are both written in place"):
        clear_([memory[:2], memory[1:]])


def test_the_gradient_op_sees_the_argument_as_it_was(sgd):
    phi.define_op("acme.sgd_grad", outputs=("param_grad",))(lambda param, param_grad: param)
    register(lambda ctx, param, param_grad: param.data * param_grad.data, op="acme.sgd_grad")
    param = X.copy()
    _, pullback = phi.vjp("acme.sgd_", param, X, rate=1)
    assert (param.tolist(), pullback(X)[0].numpy().tolist()) == ([0, 0], [1, 4])


def test_verify_applies_the_step_once(sgd):
    register(sgd_kernel, "reference", op="acme.sgd_")
    param = X.copy()
    with phi.options(verify=True):
        sgd(param, X, rate=2)
    assert param.tolist() == [-1, -2]


def test_an_object_that_numpy_reads_by_copying_is_refused(sgd):
    class Table:
        def __array__(self, dtype=None, copy=None):
            return np.ones(2, "f4")

    with pytest.raises(phi.InvalidArgumentError, match="param is written in place, but this Table has no memory"):
        sgd(Table(), X, rate=1)
    buffer = array.array("f", [1, 1])
    sgd(buffer, X, rate=1)
    assert list(buffer) == [0, -1]


def test_a_pullback_has_the_old_values_of_an_argument_that_overlaps_a_mutated_one():
    phi.define_op("acme.mul_", outputs=("x",), mutates=("x",), grad="acme.mul_grad")(lambda x, y: x)
    phi.define_op("acme.mul_grad", outputs=("x_grad", "y_grad"))(lambda x, y, out_grad: (x, y))
    register(lambda ctx, x, y: x.data * y.data, op="acme.mul_")
    register(lambda ctx, x, y, out_grad: (y.data * out_grad.data, x.data * out_grad.data), op="acme.mul_grad")
    x = np.full(1, 3, "f4")
    _, pullback = phi.vjp("acme.mul_", x, x)
    assert [x[0], *(each.numpy()[0] for each in pullback(np.ones(1, "f4")))] == [9, 3, 3]


class Producer:
    """A tensor of some library that is known only by DLPack."""

    def __init__(self, memory):
        self.__dlpack__, self.__dlpack_device__ = memory.__dlpack__, memory.__dlpack_device__


WRAPPINGS = {
    "bare": lambda x: x,
    "tensor": phi.tensor,
    "view": lambda x: phi.tensor(x).data[::-1],
    "values": lambda x: phi.ragged(x, lengths=[2]).values,
}


@pytest.mark.parametrize("wrapping", WRAPPINGS)
def test_memory_of_an_unknown_library_is_never_written(sgd, wrapping):
    memory = X.copy()
    sgd(X.copy(), Producer(memory), rate=1)
    with pytest.raises(
        phi.InvalidArgumentError, match=r"param is written in place, but it is the memory of a .*Producer"
    ):
        sgd(WRAPPINGS[wrapping](Producer(memory)), X, rate=1)
    assert memory.tolist() == X.tolist()
    assert sgd(memory, X, rate=1).numpy().tolist() == [0, 0]


@pytest.mark.parametrize("wrapping", [*WRAPPINGS, "coo", "csr"])
def test_autograd_notices_a_write_to_a_torch_tensor_that_it_saved(sgd, wrapping):
    torch = pytest.importorskip("torch")
    factor = getattr(torch.ones(2, 1), f"to_sparse_{wrapping}")() if wrapping in ("coo", "csr") else torch.ones(2)
    loss = (factor @ torch.ones(factor.shape[-1], 1, requires_grad=True)).sum()
    sgd(WRAPPINGS[wrapping](factor) if wrapping in WRAPPINGS else phi.tensor(factor).values, X, rate=1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
