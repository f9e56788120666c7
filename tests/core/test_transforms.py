import cProfile

import numpy as np
import pytest
from core.mocks import X, register

import phikernels as phi

IMAGE = np.arange(24, dtype=np.float32).reshape(1, 2, 3, 4)
AS_NHWC = {"x": phi.Arg(layout=phi.Layout.NHWC)}


@pytest.fixture
def received(scale):
    """Registers a `scale` kernel, and returns the list of the tensors that it is given."""

    def with_inputs(inputs):
        def kernel(ctx, x, *, factor):
            tensors.append(x)
            return x.data.astype(np.float32) * factor

        tensors = []
        register(kernel, inputs=inputs)
        return tensors

    return with_inputs


def test_an_argument_that_needs_nothing_is_not_copied(received):
    tensors = received({"x": phi.Arg(dtype="float32", layout=phi.Layout.ANY, place="cpu")})
    phi.ops.scale(X)
    assert tensors[0].data is X
    assert not phi.explain("scale", X).transforms


@pytest.mark.parametrize("array", [IMAGE.T, IMAGE[..., ::2], IMAGE.astype(">f4"), np.broadcast_to(X, (3, 2))])
def test_dense_inputs_arrive_contiguous_and_native(received, array):
    tensors = received({})
    assert phi.ops.scale(array).numpy().tolist() == array.tolist()
    assert tensors[0].data.flags.c_contiguous and tensors[0].data.dtype.isnative


def test_nchw_is_transposed_for_an_nhwc_kernel_and_its_result_comes_back(received):
    tensors = received(AS_NHWC)
    with phi.trace() as calls:
        out = phi.ops.scale(phi.tensor(IMAGE, layout="nchw"), factor=2)
    assert tensors[0].layout is phi.Layout.NHWC and tensors[0].data.flags.c_contiguous
    assert tensors[0].data.tolist() == IMAGE.transpose(0, 2, 3, 1).tolist()
    assert (out.layout, out.numpy().tolist()) == (phi.Layout.NCHW, (IMAGE * 2).tolist())
    assert [str(transform) for transform in calls[0].transforms] == ["x: layout nchw -> nhwc"]


def test_a_result_that_names_its_own_layout_is_believed(scale):
    register(lambda ctx, x: phi.tensor(x.data.transpose(0, 3, 1, 2).copy(), layout="nchw"), inputs=AS_NHWC)
    assert scale(phi.tensor(IMAGE, layout="nchw")).numpy().tolist() == IMAGE.tolist()


def test_an_unlabelled_tensor_is_only_labelled(received):
    tensors = received(AS_NHWC)
    assert phi.ops.scale(IMAGE).numpy().tolist() == IMAGE.tolist()
    assert tensors[0].layout is phi.Layout.NHWC and tensors[0].data is IMAGE


def test_a_layout_that_cannot_be_had_declines_the_call(received):
    received(AS_NHWC)
    with pytest.raises(phi.KernelNotFoundError, match=r"wants x as nhwc, which float32\[2\] cannot become"):
        phi.ops.scale(X)


def test_conversions_go_in_the_order_layout_dtype_place(received, device):
    tensors = received({"x": phi.Arg(dtype="float64", layout="nhwc")})
    x = phi.tensor(IMAGE, layout="nchw", place="mock")
    with phi.options(fallback="allow"):
        assert [transform.kind for transform in phi.explain("scale", x).transforms] == ["layout", "dtype", "place"]
        out = phi.ops.scale(x)
    assert (tensors[0].shape, tensors[0].dtype, tensors[0].place) == ((1, 3, 4, 2), np.float64, "cpu")
    assert (out.place, out.numpy().tolist()) == ("mock:0", IMAGE.tolist())


def define_take(**keywords):
    """An op that returns the width of its index as the kernel saw it."""
    phi.define_op("take", bounds=lambda x, index: {"index": range(x.shape[0])})(lambda x, index: phi.Meta((), "int8"))
    register(lambda ctx, x, index: np.int8(index.dtype.itemsize), op="take", **keywords)
    return lambda index: phi.ops.take(X, index).numpy().item()


def test_indices_arrive_as_int32_or_int64(scale):
    width = define_take()
    assert [width(np.ones(1, dtype)) for dtype in ("int32", "int64", "uint8", "uint32", "uint64")] == [4, 8, 8, 8, 8]


def test_bounds_are_checked_before_a_cast_could_wrap_an_index(scale):
    width = define_take(inputs={"index": phi.Arg(dtype="int32")})
    assert width([1]) == 4
    with pytest.raises(phi.OutOfRangeError, match=r"take: index\[0\] is 4294967296, out of the range \[0, 2\)"):
        width([2**32])


def test_a_frozen_index_is_checked_and_converted_once(device):
    width, index = define_take(), phi.tensor([1], dtype="uint8", place="mock").freeze()
    with phi.options(fallback="allow"):
        width(index)
        device.events.clear()
        width(index)
    # The result goes to the device and is read back; the index moves no more.
    assert device.events == ["upload", "download"]


def test_counts_and_plain_rulebooks_arrive_as_int32_or_int64_too():
    x, kernel = phi.sparse_coo([[0]] * 4, X[None], (1, 1, 1, 1, 2)), np.ones((1, 1, 1, 2, 2), np.float32)
    explanations = [
        phi.explain("graph_send_recv_grad", X, X, None, [0], [0], np.uint8([1, 0]), pool_type="MEAN"),
        phi.explain("sparse_conv3d_grad", x, kernel, np.zeros((3, 1), np.uint8), X[None]),
        phi.explain("sparse_maxpool_grad", x, np.zeros((3, 1), np.uint8), x, X[None], kernel_sizes=1),
    ]
    for explanation, name in zip(explanations, ["dst_count", "rulebook", "rulebook"], strict=True):
        assert next(each.source for each in explanation.transforms if each.argument == name) == np.uint8


def test_the_work_on_a_list_of_converted_arguments_is_linear_in_its_length():
    def calls(parts):
        xs, profile = [np.ones((2, 2), np.float32).T] * parts, cProfile.Profile()
        with phi.options(backends=["reference"]):
            profile.runcall(phi.ops.concat_grad, xs, np.ones((2 * parts, 2), np.float32))
        return sum(each.callcount for each in profile.getstats())

    calls(2)
    assert calls(400) < 4.5 * calls(100)
