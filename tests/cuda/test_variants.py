"""The convolution's variants: block tiles and cuBLAS, with and without TF32."""

import numpy as np
import pytest
from cuda_shim.support import (
    assert_matches_reference,
    normal,
    scene,
    skip_unless_the_machine_runs,
    small_integers,
    with_gradients,
)
from ops.support import bits, flat, line

import phikernels as phi
from phikernels import ops
from phikernels_cuda.primitives.convolution import METHODS, operands
from phikernels_cuda.runtime import devices

VARIANTS = [method.name for method in METHODS[1:]]


@pytest.fixture(params=VARIANTS)
def variant(request, cupy):
    """Prefers a variant, and checks afterwards that it served every convolution that ran on the GPU."""
    skip_unless_the_machine_runs(request.param)
    with phi.trace() as records:
        yield request.param
    assert {each.variant for each in records if each.key.backend == "cuda" and "conv" in each.key.op} == {request.param}


def preferring(variant, **options):
    return phi.options(prefer={"sparse_conv3d*": f"cuda/{variant}"}, **options)


def weights(taps, depth, width, dtype):
    return (normal((*taps, depth, width), "float64") / (np.prod(taps) * depth) ** 0.5).astype(dtype)


@pytest.mark.parametrize(
    ("dtype", "sites", "taps", "depth", "width", "window"),
    [
        ("float16", 140, (1, 3, 3), 40, 136, {"subm": True}),
        ("bfloat16", 30, (3, 3, 3), 32, 32, {"strides": 2, "paddings": 1}),
        ("float32", 70, (1, 1, 3), 132, 36, {"paddings": (0, 0, 1)}),
    ],
)
def test_matches_reference_with_tiles_that_are_partly_filled(variant, dtype, sites, taps, depth, width, window):
    x, kernel = scene(sites, depth, dtype), weights(taps, depth, width, dtype)
    assert_matches_reference("sparse_conv3d", x, kernel, variant=variant, **window)


def test_the_inverse_matches_reference_where_some_rows_have_no_pair(variant):
    fine, window = scene(60, 1, "float16"), {"strides": (1, 1, 3)}
    coarse, _ = ops.sparse_maxpool(fine, kernel_sizes=(1, 1, 2), paddings=0, **window)
    x = coarse.with_values(normal((coarse.meta.nnz, 32), "float16"))
    kernel = weights((1, 1, 2), 32, 32, "float16")
    assert_matches_reference("sparse_conv3d_inverse", x, kernel, fine, variant=variant, **window)


def test_no_sites_give_a_weight_gradient_of_zeros(variant):
    assert_matches_reference(
        "sparse_conv3d", scene(0, 32, "float16"), weights((1, 1, 3), 32, 32, "float16"), variant=variant
    )


def test_float32_is_rounded_to_tf32_only_when_that_is_allowed(variant):
    """1 + 2^-12 is 1 in TF32, and small integers are exact in it."""
    x, kernel = scene(20, 32, "float32").to("gpu"), small_integers((1, 1, 3, 32, 40), "float32")
    signs = np.sign(x.values.numpy())

    def run(values, **options):
        with preferring(variant, **options):
            return bits(with_gradients("sparse_conv3d", (x.with_values(values), kernel), {"subm": True}))

    nudged, exact = signs * np.float32(1 + 2**-12), run(signs)
    assert run(nudged, tf32=True) == exact != run(nudged)


def test_a_weight_that_is_not_finite_reaches_only_the_rows_that_use_its_tap(variant):
    x = line(9, {0: 1, 1: 2, 5: 3}).with_values(np.outer([1, 2, 3], np.ones(32)).astype("float16"))
    kernel = np.multiply.outer([np.inf, 1, 10], np.ones((32, 32))).astype("float16")[None, None]
    with preferring(variant):
        out, _ = ops.sparse_conv3d(x.to("gpu"), kernel, subm=True)
    assert out.values.numpy().tolist() == [[32 * 21] * 32, [np.inf] * 32, [32 * 3] * 32]


def test_the_fused_op_finishes_every_row_even_one_that_was_computed_again(variant):
    x = line(9, {0: 1, 1: 2, 5: 3}).with_values(np.outer([1, 2, 3], np.ones(32)).astype("float16"))
    kernel = np.multiply.outer([np.inf, 1, 10], np.ones((32, 32))).astype("float16")[None, None]
    bias, residual = np.arange(32, dtype="float16"), np.outer([-600, 0, -100], np.ones(32)).astype("float16")
    with preferring(variant):
        out = ops.sparse_conv3d_fused(x.to("gpu"), kernel, bias, residual, subm=True, relu=True)
    assert out.values.numpy().tolist() == [list(range(72, 104)), [np.inf] * 32, [0] * 4 + list(range(28))]


def test_rows_and_weights_may_start_at_any_element_of_a_buffer(variant):
    x, kernel = scene(20, 32, "float16").to("gpu"), phi.tensor(weights((1, 1, 1), 32, 32, "float16"), place="gpu")

    def shifted(tensor):
        buffer = phi.tensor(np.append(np.zeros(1, "float16"), tensor.values.numpy()), place="gpu").data
        return tensor.with_values(buffer[1:].reshape(tensor.data.shape))

    with preferring(variant):
        runs = [
            bits(with_gradients("sparse_conv3d", each, {})) for each in [(x, kernel), (shifted(x), shifted(kernel))]
        ]
    assert runs[0] == runs[1]


def test_a_variant_runs_only_when_it_is_asked_for_and_says_why_it_declines(machine):
    def explained(variant, taps=(1, 1, 1), depth=32, groups=1):
        x, kernel = scene(3, depth * groups, "float16").to("gpu"), weights(taps, depth, 32, "float16")
        with preferring(variant) if variant else phi.options():
            return phi.explain("sparse_conv3d", x, kernel, groups=groups, subm=True)

    assert explained(None).kernel.variant is None
    assert explained("tiles_64x32").kernel.variant == "tiles_64x32"
    for explanation, reason in [
        (explained("tiles_64x32", depth=12), "multiples of 8"),
        (explained("tiles_64x32", taps=(3, 3, 5)), "at most 32 taps"),
        (explained("cublas", groups=2), "only groups=1"),
        (explained("cublas", depth=16), "at least 32 channels"),
    ]:
        assert explanation.kernel.variant is None and reason in str(explanation)
    machine.capabilities[1] = (7, 5)
    devices.properties.cache_clear()
    assert "compute capability 8.0" in str(explained("tiles_64x32"))


@pytest.mark.parametrize(("prefer", "channels", "groups"), [("cuda", 4, 1), ("cuda", 2, 2), ("cuda/tiles_64x32", 4, 1)])
def test_the_weight_gradient_keeps_its_precision_in_one_long_run(cupy, monkeypatch, prefer, channels, groups):
    """A wide layer has few runs. Added one after another, 30,000 tenths are off by 2e-4."""
    monkeypatch.setattr(operands, "MOST_RUNS", 1)
    sites = np.zeros((4, 30_000), np.int32)
    sites[3] = np.arange(30_000)
    x = phi.sparse_coo(sites, np.ones((30_000, channels), np.float32), (1, 1, 1, 30_000, channels)).to("gpu")
    kernel, tenths = (
        np.ones((1, 1, 1, channels // groups, channels), np.float32),
        np.full(x.data.shape, 0.1, np.float32),
    )
    with phi.options(prefer={"*": prefer}):
        _, kernel_grad = ops.sparse_conv3d_grad(x, kernel, None, tenths, groups=groups, subm=True)
    np.testing.assert_allclose(flat(kernel_grad), 3000, rtol=5e-5)
