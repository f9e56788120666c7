import traceback

import numpy as np
import pytest
from core.mocks import X, add_backend, register, scale_kernel

import phikernels as phi
from phikernels.core.caches import CACHES

pytestmark = pytest.mark.usefixtures("scale")


@pytest.mark.parametrize(
    ("tensors", "attrs", "message"),
    [
        ((), {}, "the tensor argument x is missing"),
        ((X, 0), {}, "got 2 positional arguments; give axis, keepdim by keyword"),
        ((X,), {"x": X}, "x is given twice"),
        ((X,), {"keepdims": True}, "unknown attribute 'keepdims'; did you mean keepdim"),
        ((None,), {}, "x must be a tensor, got None"),
        ((phi.Meta((2,), "float32"),), {}, "x is a Meta, which has no data"),
    ],
)
def test_a_call_that_does_not_fit_the_signature_says_how(tensors, attrs, message):
    with pytest.raises(phi.InvalidArgumentError, match=f"^mode: .*{message}"):
        phi.dispatch("mode", *tensors, **attrs)


def test_an_attribute_with_no_default_must_be_given():
    with pytest.raises(phi.InvalidArgumentError, match="the attribute num_segments is missing"):
        phi.ops.segment_softmax(X, [0, 0])


@pytest.mark.parametrize("door", [phi.dispatch, phi.infer, phi.explain, phi.vjp, lambda op, x: getattr(phi.ops, op)])
def test_an_unknown_op_suggests_near_names(door):
    with pytest.raises(phi.UnknownOpError, match="unknown op 'sequence_pol'; did you mean sequence_pool"):
        door("sequence_pol", X)


def test_hasattr_can_ask_for_an_op():
    assert hasattr(phi.ops, "mode") and not hasattr(phi.ops, "median")


def test_attributes_that_are_equal_but_not_the_same_never_share_a_plan():
    seen, x, changing = [], phi.tensor(X), [1]
    register(lambda ctx, x, *, factor: seen.append(repr(factor)) or x.data.copy())
    factors = [1, 1.0, True, 0.0, -0.0, (1,), (1.0,), np.float32(1), np.arange(2000), np.arange(2000) * 2, changing]
    for factor in factors * 2:
        phi.ops.scale(x, factor=factor)
    assert seen == [repr(factor) for factor in factors * 2]
    changing.append(2)
    phi.ops.scale(x, factor=[1])
    assert seen[-1] == "[1]"


def test_a_repeated_call_is_planned_once():
    planned = []
    phi.define_op("counted")(lambda x: planned.append(x.shape) or x)
    register(lambda ctx, x: x.data.copy(), op="counted")
    for x in (X, phi.tensor(X), X + 1, X[:1]):
        phi.ops.counted(x)
    assert planned == [(2,), (1,)]


def test_plans_do_not_pile_up_when_shapes_keep_changing():
    register(scale_kernel)
    for size in range(2100):
        assert phi.ops.scale(np.ones(size, np.float32)).shape == (size,)
    assert all(each.cache_info().currsize <= 2048 for each in CACHES.values())


def test_an_ops_arithmetic_on_extents_does_not_leak_into_shapes():
    phi.define_op("halve")(lambda x: phi.Meta((x.shape[0] / 2,), x.dtype))
    register(lambda ctx, x: x.data[::2].copy(), op="halve")
    assert repr(phi.ops.halve(np.ones(2 * 7919, np.float32)).shape) == "(7919,)"


def test_an_exception_in_a_kernel_keeps_its_traceback_gains_the_key_and_is_not_retried():
    def failing_kernel(ctx, x, *, factor):
        raise ZeroDivisionError("the cause")

    add_backend("sound")
    register(failing_kernel)
    with pytest.raises(ZeroDivisionError) as caught:
        phi.ops.scale(X)
    assert (str(caught.value), caught.traceback[-1].name) == ("the cause", "failing_kernel")
    assert "scale (acme, any, float32)" in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    "wrap", [lambda out: out, np.asarray, phi.tensor, lambda out: (out,), lambda out: np.array(out, ">f4")]
)
def test_a_kernel_returns_arrays_scalars_or_tensors(wrap):
    register(lambda ctx, x, *, factor: wrap(x.data * factor))
    out = phi.ops.scale(np.float32(2), factor=3)
    assert (type(out), type(out.data), out.dtype, out.numpy().tolist()) == (phi.Tensor, np.ndarray, np.float32, 6)


@pytest.mark.parametrize("wrong", [X[:1], X.astype("float64"), None, (X, X), "text", phi.ragged(X, lengths=[2])])
def test_a_result_that_contradicts_the_op_names_the_kernel(wrong):
    def careless_kernel(ctx, x):
        return wrong

    register(careless_kernel)
    with pytest.raises(phi.VerificationError, match=r"careless_kernel for scale \(acme.* infers float32\[2\]"):
        phi.ops.scale(X)


def test_an_extent_may_depend_on_the_data_and_an_output_may_be_absent():
    phi.define_op("positive", outputs=("out", "extra"))(lambda x: (phi.Meta((None,), x.dtype), None))
    register(lambda ctx, x: (x.data[x.data > 1], None), op="positive")
    out, extra = phi.ops.positive(X)
    assert (out.shape, extra) == ((1,), None)
    register(lambda ctx, x: x.data.copy(), op="positive", override=True)
    with pytest.raises(phi.VerificationError, match=r"returned ndarray, but the op infers \(out, extra\)"):
        phi.ops.positive(X)


def test_the_host_context_allocates_and_has_no_stream():
    def kernel(ctx, x):
        assert (ctx.place, ctx.stream) == ("cpu", None) and ctx.threads >= 1
        large = ctx.empty((100, 100), "bfloat16")
        assert (large.shape, large.flags.carray, large.ctypes.data % 64) == ((100, 100), True, 0)
        return ctx.zeros(2, x.dtype)

    register(kernel)
    assert phi.ops.scale(X).numpy().tolist() == [0, 0]


def test_infer_needs_no_kernel_and_no_data():
    assert phi.infer("scale", X) == phi.Meta((2,), "float32")
    values, indices = phi.infer("mode", phi.Meta((5, 7), "int16"), axis=0, keepdim=True)
    assert (values, indices) == (phi.Meta((1, 7), "int16"), phi.Meta((1, 7), "int64"))
    assert phi.infer("sequence_pool", phi.ragged(X, lengths=[1, 0, 1])) == (phi.Meta((3,), "float32"), None)
    with pytest.raises(phi.InvalidArgumentError, match="axis 1 is out of range"):
        phi.infer("mode", X, axis=1)


def test_inferred_metas_can_be_fed_to_the_next_op():
    out, rulebook = phi.infer("sparse_maxpool", phi.Meta((1, 8, 8, 8, 3), "float32", "sparse_coo"), kernel_sizes=2)
    assert (out.shape, out.layout, out.nnz, rulebook.shape) == ((1, 4, 4, 4, 3), phi.Layout.SPARSE_COO, None, (3, None))
    assert phi.infer("mode", out.values, axis=0)[0].shape == (3,)
    assert phi.infer("graph_send_recv", out.values, [0], [0], out_size=5)[0].shape == (5, 3)


def test_a_trace_lists_the_calls_completed_in_its_block():
    register(scale_kernel)
    with phi.trace() as outer:
        phi.ops.scale(X)
        with phi.trace() as inner:
            phi.ops.scale(X[::-1])
        with pytest.raises(phi.KernelNotFoundError):
            phi.ops.scale([1])
    phi.ops.scale(X)
    assert (type(outer), len(outer), inner) == (list, 2, outer[1:])
    assert [(call.key.op, len(call.transforms), call.fallback) for call in outer] == [
        ("scale", 0, False),
        ("scale", 1, False),
    ]
    assert all(call.seconds > 0 for call in outer)
