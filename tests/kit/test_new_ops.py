"""A third party's op is checked like a built-in."""

import numpy as np
import pytest

import phikernels as phi
from phikernels import testing


def some_samples(dtype):
    x = np.random.default_rng(0).standard_normal((40, 30))
    x[0] = 0
    yield (x.astype(dtype),), {"slopes": (0.25, 2.0)}


@pytest.fixture
def define_bend(scratch_registry):
    """An op with a kink at 0, whose gradient is off by `error` in one element."""

    def define(error=0.0, samples=some_samples, backend="reference", dtypes=("float64",)):
        @phi.define_op("bend", grad="bend_grad", samples=samples)
        def bend(x, *, slopes):
            return x

        @phi.define_op("bend_grad", outputs=("x_grad",))
        def bend_grad(x, out_grad, *, slopes):
            return x

        @phi.register_kernel("bend", backend=backend, dtypes=dtypes)
        def forward(ctx, x, *, slopes):
            return (x.data * np.where(x.data < 0, *slopes)).astype(x.dtype)

        @phi.register_kernel("bend_grad", backend=backend, dtypes=dtypes)
        def backward(ctx, x, out_grad, *, slopes):
            x_grad = out_grad.data * np.where(x.data < 0, *slopes)
            x_grad[5, 5] += error
            return x_grad.astype(x.dtype)

    return define


def statuses(backend="reference", **more):
    return [check.run().status for check in testing.checks(backend, "bend*", **more)]


@pytest.mark.parametrize("dtypes", [["float64"], ["float32"], ["bfloat16", "float64"]])
def test_a_right_gradient_passes_even_on_its_kink(dtypes, define_bend):
    define_bend(dtypes=dtypes)
    assert set(statuses()) == {"passed"}


@pytest.mark.parametrize(("dtype", "error"), [("float64", 1e-3), ("float32", 10.0)])
def test_finite_differences_catch_one_wrong_element_in_reference(dtype, error, define_bend, tmp_path):
    define_bend(error, dtypes=[dtype])
    result = testing.checks("reference", "bend_grad")[0].run(tmp_path)
    assert "finite differences of bend give" in result.reason
    assert statuses(cases=tmp_path) == ["passed", "failed"]

    define_bend(dtypes=[dtype])
    assert statuses(cases=tmp_path) == ["passed", "passed"]


def test_a_gradient_that_no_difference_can_confirm_is_unchecked(define_bend):
    define_bend(1.0, samples=lambda dtype: [testing.Nondifferentiable(*each) for each in some_samples(dtype)])
    assert statuses() == ["passed", "unchecked"]


def test_another_backend_is_held_to_reference(define_bend, acme, tmp_path):
    define_bend()
    define_bend(0.5, backend="acme", dtypes=["float64"])
    assert [check.run(tmp_path).status for check in testing.checks("acme")] == ["passed", "failed"]
    assert statuses("acme", cases=tmp_path) == ["passed", "failed"]


@pytest.mark.parametrize("samples", [None, lambda dtype: []])
def test_an_op_without_samples_is_unchecked(samples, define_bend):
    define_bend(samples=samples)
    assert statuses() == ["unchecked", "unchecked"]


def test_an_op_without_a_reference_kernel_is_unchecked(define_bend, acme):
    define_bend(backend="acme")
    assert statuses("acme") == ["unchecked", "unchecked"]


def test_a_wrong_gradient_is_caught_even_without_a_reference_kernel(define_bend, acme):
    define_bend(0.5, backend="acme")
    assert statuses("acme") == ["unchecked", "failed"]


@pytest.mark.parametrize(
    "samples", ["no_such_module:samples", lambda dtype: [1 / 0], lambda dtype: [((np.ones(3, dtype),), {"slope": 1})]]
)
def test_broken_samples_fail(samples, define_bend):
    define_bend(samples=samples)
    assert statuses() == ["failed", "failed"]


def test_bench_times_the_largest_sample_of_an_op_without_workloads(define_bend, cli):
    define_bend()
    rows = cli("bench", "--op", "bend*", "--dtype", "float64").output.splitlines()
    assert [row.split()[:4] for row in rows[1:3]] == [[op, "its", "largest", "sample"] for op in ("bend", "bend_grad")]
