import contextlib

import numpy as np
import pytest
from core.mocks import X, register, scale_kernel
from ops.support import INF, NAN, line

import phikernels as phi
from phikernels.tensors.comparison import array_difference, difference

pytestmark = pytest.mark.usefixtures("scale")


def test_a_wrong_kernel_is_caught_only_under_verify_with_its_worst_element():
    register(scale_kernel, "reference")
    register(lambda ctx, x: x.data + np.float32([0.01, 5]))
    assert phi.ops.scale(X).numpy()[1] == 7
    message = r"scale \(acme, any, float32\) disagrees with reference: out\[1\] is 7.0, expected 2.0 \(2 of 2"
    with phi.options(verify=True), pytest.raises(phi.VerificationError, match=message):
        phi.ops.scale(X)


def test_rounding_passes_and_the_chosen_kernels_own_result_is_returned_and_traced():
    register(scale_kernel, "reference")
    register(lambda ctx, x: np.nextafter(x.data, np.float32(9)))
    with phi.options(verify=True, backends=["acme"]), phi.trace() as calls:
        assert (phi.ops.scale(X).numpy() > X).all()
    assert [call.key.backend for call in calls] == ["acme"]


def test_every_output_is_verified():
    register(lambda ctx, x: (np.float32(1), np.int64(0)), op="mode")
    with phi.options(verify=True), pytest.raises(phi.VerificationError, match=r"indices\[\] is 0, expected 1"):
        phi.ops.mode(np.float32([1, 1]))


def test_a_pullback_is_verified_if_its_forward_was():
    register(lambda ctx, x: x.data.clip(0), op="relu")
    register(lambda ctx, out, out_grad: -out_grad.data, op="relu_grad")
    with phi.options(verify=True):
        _, pullback = phi.vjp("relu", X)
    with pytest.raises(phi.VerificationError, match="relu_grad"):
        pullback(X)


def test_a_call_that_reference_cannot_check_does_not_pass_as_verified():
    register(scale_kernel)
    with phi.options(verify=True), pytest.raises(phi.KernelNotFoundError, match="needs a reference kernel"):
        phi.ops.scale(X)


@pytest.mark.parametrize(
    ("actual", "expected", "dtype", "agree"),
    [
        ([NAN, INF, -0.0], [NAN, INF, 0.0], "float32", True),
        ([NAN], [1], "float32", False),
        ([1], [NAN], "float32", False),
        ([3e38], [INF], "float32", False),
        ([-INF], [INF], "float32", False),
        ([1.001], [1], "float16", True),
        ([1.001], [1], "float32", False),
        ([1 + 1e-7], [1], "float64", False),
        ([1e9, 1, 1, 2], [1e9, 1, 1, 1], "float32", False),
        ([2**60 + 1], [2**60], "int64", False),
    ],
)
def test_the_tolerance_follows_the_dtype(actual, expected, dtype, agree):
    assert (array_difference("out", np.array(actual, dtype), np.array(expected, dtype)) is None) == agree


def test_sites_and_offsets_are_compared_too():
    assert "out.indices[3, 0] is 1" in difference("out", line(3, {1: 5}), line(3, {2: 5}))
    assert "out.levels[0][1]" in difference("out", phi.ragged(X, lengths=[1, 1]), phi.ragged(X, lengths=[2, 0]))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "float64", "complex64", "float8_e5m2"])
def test_the_tolerance_follows_the_size_of_the_data(dtype):
    small = np.array([1e-4, 2e-4, 3e-4]).astype(dtype)
    assert "is 0" in array_difference("out", np.zeros_like(small), small)


def test_complex_numbers_get_the_tolerance_of_their_parts():
    expected = np.complex64([1 + 1j, NAN])
    assert array_difference("out", expected + np.complex64(1e-5j), expected) is None
    assert "out[0]" in array_difference("out", expected + np.complex64(1e-3j), expected)


@pytest.mark.parametrize(("error", "agree"), [(1e-7, True), (1e-3, False)])
@pytest.mark.parametrize("size", [1, 1e-12])
def test_a_sum_that_cancels_is_allowed_the_rounding_of_its_terms(size, error, agree):
    register(lambda ctx, x: x.data - x.data[::-1], "reference")
    register(lambda ctx, x: x.data * np.float32(error))
    with phi.options(verify=True), contextlib.nullcontext() if agree else pytest.raises(phi.VerificationError):
        phi.ops.scale(np.float32([size, size]))


def test_an_undeclared_write_is_caught_even_in_reference():
    register(lambda ctx, x: np.negative(x.data, out=x.data).copy(), "reference")
    with phi.options(verify=True), pytest.raises(phi.VerificationError, match=r"not in `mutates`: x\[0\] was 1"):
        phi.ops.scale(np.float32([1, 2]))


def test_an_argument_may_change_with_the_in_place_argument_that_it_overlaps():
    x = np.float32([1, 2])
    with phi.options(verify=True):
        phi.ops.add_(x, x)
    assert x.tolist() == [2, 4]
