"""A few small calls that reach most kernels. `tools.gpu_check` runs this file under compute-sanitizer."""

import numpy as np
import pytest
from cuda_shim.support import assert_matches_reference, normal, scene, small_integers, training_step

import phikernels as phi

pytestmark = pytest.mark.usefixtures("cupy")


def test_every_family_gives_finite_gradients():
    assert all(np.isfinite(gradient.values.numpy()).all() for gradient in training_step()())


@pytest.mark.parametrize(("depth", "width"), [(9, 17), (8, 24)], ids=["unaligned", "aligned"])
def test_a_convolution_on_tensor_cores(depth, width):
    kernel = (normal((1, 3, 3, depth, width), "float64") / 8).astype("float16")
    assert_matches_reference("sparse_conv3d", scene(70, depth, "float16"), kernel, subm=True)


def test_a_long_segment_and_both_kinds_of_mode():
    assert_matches_reference("sequence_pool", phi.ragged(small_integers((300, 1), "float32"), lengths=[7, 0, 293]))
    for length in (300, 2049):
        assert_matches_reference("mode", small_integers((2, length), "float32"))


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_a_convolution_through_shared_memory(dtype):
    kernel = (normal((1, 1, 3, 40, 8), "float64") / 8).astype(dtype)
    assert_matches_reference("sparse_conv3d", scene(70, 40, dtype), kernel, variant="tiles_64x32", subm=True)
