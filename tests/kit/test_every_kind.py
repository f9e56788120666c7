"""The kit serves every kind of op: a right kernel passes, and each planted fault is found and saved."""

import json
import re

import numpy as np
import pytest
from kit import kinds

import phikernels as phi
from phikernels import testing

pytestmark = pytest.mark.usefixtures("every_kind")


def statuses(backend, op="*", **more):
    return {str(check): check.run().status for check in testing.checks(backend, op, **more)}


def test_a_right_kernel_of_every_kind_passes():
    for name in kinds.OPS:
        kinds.register(name, "acme")
    found = statuses("reference", "k.*") | statuses("acme")
    assert {name: status for name, status in found.items() if status != "passed"} == {}


def stack_backwards(ctx, xs):
    return np.stack(xs[::-1])


def stack_scribbles(ctx, xs):
    out = np.stack(xs)
    xs[2].data[1, 1] = 0
    return out


def stack_grad_reads_xs(ctx, xs, out_grad):
    return [row + 0 * x.data for row, x in zip(out_grad.data, xs, strict=True)]


def unstack_returns_views(ctx, x):
    return list(x.data)


def update_forgets_velocity(ctx, param, velocity, grad, *, rate):
    param.data[...] -= rate * (velocity.data + grad.data)
    return param


def update_clears_grad(ctx, param, velocity, grad, *, rate):
    kinds.update(ctx, param, velocity, grad, rate=rate)
    grad.data[...] = 0
    return param


def fill_leaves_a_row(ctx, *, shape, value, dtype):
    out = ctx.empty(shape, dtype)
    out[:-1] = value
    return out


def ignores_cos_grad(ctx, x, sin_grad, cos_grad):
    return sin_grad.data * np.cos(x.data)


def needs_cos_grad(ctx, x, sin_grad, cos_grad):
    return kinds.sincos_backward(ctx, x, sin_grad, sin_grad if cos_grad is None else cos_grad)


def second_has_wrong_sign(ctx, x, sin_grad, cos_grad, x_grad_grad):
    x_grad, *others = kinds.sincos_second(ctx, x, sin_grad, cos_grad, x_grad_grad)
    return -x_grad, *others


def noise_leaves_a_row(ctx, x):
    out = ctx.empty(x.shape, x.dtype)
    out[1:] = np.random.default_rng().random(out[1:].shape)
    return out


def zeros(ctx, x):
    return np.zeros(x.shape, x.dtype)


@pytest.mark.parametrize(
    ("name", "dtype", "kernel", "message"),
    [
        ("stack", "float32", stack_backwards, r"k.stack\(xs: \[float32\[4, 5\], .*\nout\[.* expected"),
        ("stack", "float32", stack_scribbles, r"changed its input.*: xs\[2\]\[1, 1\] was"),
        ("stack_grad", "float32", stack_grad_reads_xs, r"with no values in xs.*\nxs_grad\[0\]\[0, 0\] is nan"),
        ("unstack", "float32", unstack_returns_views, r"outs\[0\] aliases the input x"),
        ("unstack_grad", "float32", lambda ctx, outs_grad: np.stack(outs_grad[::-1]), r"x_grad\[.* expected"),
        ("momentum_", "float32", update_forgets_velocity, r"\nvelocity\[.* expected"),
        ("momentum_", "float32", update_clears_grad, "not in `mutates`: grad"),
        *(("fill", dtype, fill_leaves_a_row, r"out\[2, 0\] was left") for dtype in kinds.DTYPES["fill"]),
        ("sincos_grad", "float32", ignores_cos_grad, r"x_grad\[.* expected"),
        ("sincos_grad", "float32", needs_cos_grad, "without cos_grad"),
        ("sincos_double_grad", "float32", second_has_wrong_sign, r"x_grad\[.* expected"),
        ("fft", "complex64", lambda ctx, x: np.fft.fft(x.data).conj(), r"out\[.*j\), expected"),
        ("flatten", "float32", lambda ctx, x: x.data.T.reshape(-1), r"out\[.* expected"),
        ("noise", "float32", noise_leaves_a_row, r"out\[0, 0\] was left unwritten"),
        ("row_sums", "float32", lambda ctx, a: a.data.copy(), r"sparse_csr.*\nout\[.* expected"),
        *(("softmax", dtype, zeros, r"out\[.*\] is 0(\.0)?, expected") for dtype in kinds.DTYPES["softmax"]),
    ],
)
def test_a_planted_fault_is_caught(name, dtype, kernel, message, fault_of):
    kinds.register(name, "acme", kernel, [dtype])
    assert re.search(message, fault_of())


@pytest.mark.parametrize(
    ("name", "kernel"),
    [
        ("stack_grad", lambda ctx, xs, out_grad: [row.copy() for row in out_grad.data[::-1]]),
        ("unstack_grad", lambda ctx, outs_grad: np.stack(outs_grad[::-1])),
        ("sincos_grad", ignores_cos_grad),
        ("sincos_double_grad", second_has_wrong_sign),
        ("fft_grad", lambda ctx, out_grad: np.fft.fft(out_grad.data)),
    ],
)
def test_finite_differences_catch_a_wrong_reference_gradient(name, kernel):
    kinds.register(name, "reference", kernel, override=True)
    for check in testing.checks("reference", f"k.{name}"):
        assert "but finite differences of" in check.run().reason


def test_finite_differences_follow_the_size_of_the_outputs():
    phi.define_op("k.tiny", grad="k.tiny_grad", samples=kinds.one_matrix)(kinds.like_input)
    phi.define_op("k.tiny_grad", outputs=["x_grad"])(kinds.fft_grad)
    on_reference = {"backend": "reference", "dtypes": ["float32"], "override": True}
    phi.register_kernel("k.tiny", **on_reference)(lambda ctx, x: x.data * 1e-6)
    for factor, status in ((1e-6, "passed"), (0, "failed")):
        phi.register_kernel("k.tiny_grad", **on_reference)(lambda ctx, out_grad, by=factor: out_grad.data * by)
        assert testing.checks("reference", "k.tiny_grad")[0].run().status == status


def test_an_fft_that_rounds_differently_passes():
    def by_matrix(ctx, x):
        size = x.shape[-1]
        return x.data @ np.exp(-2j * np.pi * np.outer(range(size), range(size)) / size).astype(x.dtype)

    kinds.register("fft", "acme", by_matrix, supports=lambda x: "too long" * (x.shape[-1] > 256) or None)
    assert set(statuses("acme").values()) == {"passed"}


@pytest.mark.parametrize(("tolerance", "status"), [(None, "failed"), (1e-2, "passed"), ({"float64": 1e-2}, "failed")])
def test_an_op_states_its_own_tolerance(tolerance, status):
    phi.define_op("k.rough", samples=kinds.one_matrix, tolerance=tolerance)(kinds.like_input)
    for backend, factor in (("reference", 1), ("acme", 1.005)):
        phi.register_kernel("k.rough", backend=backend, dtypes="float32")(lambda ctx, x, by=factor: x.data * by)
    assert testing.checks("acme")[0].run().status == status


def test_a_random_op_says_that_its_values_were_not_compared():
    assert "the op is random" in testing.checks("reference", "k.noise")[0].run().omitted[0]


def ignores_strides(ctx, x):
    flat = np.lib.stride_tricks.as_strided(x.data, (x.data.size,), (x.data.itemsize,))
    return np.maximum(flat, 0).reshape(x.shape)


def flips_negative_strides(ctx, x):
    return np.array(np.maximum(x.data[::-1] if x.ndim and x.data.strides[0] < 0 else x.data, 0), order="C")


@pytest.mark.parametrize(("kernel", "view"), [(ignores_strides, "every other"), (flips_negative_strides, "reversed")])
def test_a_kernel_that_asks_for_views_gets_them(kernel, view, acme, fault_of):
    acme("relu", inputs={"x": phi.Arg(strided=True)})(kernel)
    assert view in fault_of()


def test_a_strided_in_place_kernel_must_leave_the_gaps(fault_of):
    def clears_gaps(ctx, param, velocity, grad, *, rate):
        kinds.update(ctx, param, velocity, grad, rate=rate)
        if param.data.strides[-1] == 8:
            np.lib.stride_tricks.as_strided(param.data, (2,), (4,))[1] = 0
        return param

    kinds.register("momentum_", "acme", inputs={"param": phi.Arg(strided=True)})
    assert set(statuses("acme").values()) == {"passed"}
    kinds.register("momentum_", "acme", clears_gaps, inputs={"param": phi.Arg(strided=True)}, override=True)
    assert "wrote outside param, at element 1 " in fault_of()


def test_every_variant_is_checked_by_itself(cli, tmp_path):
    kinds.register("stack", "acme")
    kinds.register("stack", "acme", stack_backwards, variant="last", priority=-1)
    kinds.register("stack", "reference", stack_backwards, variant="first", priority=1)
    found = [(check.variant, check.run(tmp_path).status) for check in testing.checks("acme")]
    assert found == [(None, "passed"), ("last", "failed")]
    assert list(statuses("acme", cases=tmp_path).values()) == ["passed", "failed"]
    assert list(statuses("reference", "k.stack").values()) == ["passed", "failed"]
    assert re.search(r"k.stack/last +failed", cli("check", "--backend", "acme").output)


def test_an_overridden_kernel_does_not_pass_in_the_name_of_one_that_declines():
    kinds.register("stack", "acme")
    kinds.register("stack", "acme", stack_backwards, override=True, supports=lambda xs: "never")
    assert set(statuses("acme").values()) == {"declined"}


@pytest.fixture
def composite(acme):
    """Defines `k.double`, whose kernels only dispatch `add`. The backend `acme` serves that."""
    phi.register_backend(phi.Backend("acme", place="cpu", priority=99))
    phi.define_op("k.double", grad="k.double_grad", samples=kinds.one_matrix)(kinds.like_input)
    phi.define_op("k.double_grad", outputs=["x_grad"])(kinds.fft_grad)

    def define(add=np.add, gradient=lambda ctx, out_grad: phi.ops.add(out_grad, out_grad)):
        acme("add")(lambda ctx, x, y: add(x.data, y.data))
        phi.register_kernel("k.double", backend="composite", dtypes="float32")(lambda ctx, x: phi.ops.add(x, x))
        phi.register_kernel("k.double_grad", backend="composite", dtypes="float32")(gradient)
        return list(statuses("composite", "k.*").values())

    return define


def test_a_composite_kernel_is_compared_with_itself_over_reference(composite):
    assert composite(add=np.subtract) == ["failed", "failed"]


def test_a_composite_gradient_is_compared_with_differences(composite):
    assert composite(gradient=lambda ctx, out_grad: out_grad.data.copy()) == ["passed", "failed"]


def test_a_composite_kernel_is_the_oracle_where_reference_has_none(composite, acme):
    assert composite() == ["passed", "passed"]
    acme("k.double")(lambda ctx, x: 2 * x.data)
    acme("k.double_grad")(lambda ctx, out_grad: 3 * out_grad.data)
    assert list(statuses("acme", "k.*").values()) == ["passed", "failed"]


def test_a_floating_output_with_no_gradient_gets_a_warning_and_show_says_so(cli):
    phi.define_op("k.half", outputs=["sin", "cos"], grad="k.half_grad", samples=kinds.one_matrix)(kinds.sincos)
    phi.define_op("k.half_grad", outputs=["x_grad"])(lambda x, out_grad: x)
    phi.register_kernel("k.half", backend="reference", dtypes="float32")(kinds.OPS["sincos"][2])
    result = cli("check", "--backend", "reference", "--op", "k.half")
    assert (result.exit_code, "WARNING k.half\n  the floating output cos of k.half has no" in result.output) == (
        0,
        True,
    )
    assert "Differentiable outputs: sin\nDetached outputs: cos\n" in cli("show", "k.half").output
    assert json.loads(cli("show", "k.sincos", "--json").output)["differentiable"] == ["sin", "cos"]
    assert testing.checks("reference", "k.sincos")[0].run().warnings == ()


@pytest.mark.parametrize(
    ("name", "dtype", "kernel", "message"),
    [
        ("stack", "float32", stack_scribbles, r"not in `mutates`: xs\[2\]\[1, 1\]"),
        ("momentum_", "float32", update_clears_grad, "not in `mutates`: grad"),
        ("momentum_", "float32", update_forgets_velocity, r"disagrees with reference: velocity\["),
        ("fill", "int4", lambda ctx, *, shape, value, dtype: np.zeros(shape, dtype), "is 0, expected 1"),
        ("softmax", "bfloat16", zeros, "is 0.0, expected"),
    ],
)
def test_verify_catches_a_planted_fault(name, dtype, kernel, message):
    kinds.register(name, "acme", kernel, [dtype])
    ((tensors, attrs),) = kinds.OPS[name][1]["samples"](np.dtype(dtype))
    with phi.options(verify=True, backends=["acme"]), pytest.raises(phi.VerificationError, match=message):
        phi.dispatch(f"k.{name}", *tensors, **attrs)


@pytest.mark.parametrize("name", [name for name, (_, rules, _) in kinds.OPS.items() if "samples" in rules])
def test_verify_accepts_a_right_kernel_and_changes_nothing(name):
    kinds.register(name, "acme")
    dtype, found = np.dtype(kinds.DTYPES.get(name, ["float32"])[0]), []
    for verify in (False, True):
        ((tensors, attrs),) = kinds.OPS[name][1]["samples"](dtype)
        with phi.options(verify=verify, backends=["acme"]):
            found.append(np.array(phi.dispatch(f"k.{name}", *tensors, **attrs)))
    assert np.array_equal(*found) == (name != "noise")


@pytest.mark.parametrize(("change", "status"), [(np.positive, "passed"), (np.conj, "failed")])
def test_a_gradient_whose_key_has_another_dtype_than_its_forward_is_reached(change, status):
    phi.define_op("k.abs", grad="k.abs_grad", samples=kinds.one_matrix)(lambda x: phi.Meta(x.shape, "float32"))
    phi.define_op("k.abs_grad", outputs=["x_grad"])(lambda out_grad, x: x)
    phi.register_kernel("k.abs", backend="reference", dtypes="complex64")(lambda ctx, x: np.abs(x.data))

    @phi.register_kernel("k.abs_grad", backend="reference", dtypes="float32")
    def gradient(ctx, out_grad, x):
        return change(out_grad.data * x.data / np.abs(x.data))

    assert testing.checks("reference", "k.abs_grad")[0].run().status == status
