"""A bfloat16 convolution takes the matrix unit, the dot product or float32, by its processor and its channels."""

import numpy as np
import pytest
from cpu.workload import results

import phikernels as phi


@pytest.mark.parametrize("window", [{"subm": True}, {"strides": 2}], ids=["submanifold", "strided"])
@pytest.mark.parametrize(
    ("inputs", "outputs", "groups"), [(32, 32, 1), (34, 48, 1), (33, 130, 1), (130, 33, 1), (38, 35, 3), (30, 64, 1)]
)
def test_every_path_gives_the_exact_sums_of_small_integers(inputs, outputs, groups, window):
    """These sums are exact in float32, so the only rounding is that of the result."""
    random, shape = np.random.default_rng(0), (1, 7, 7, 7)
    sites = np.unravel_index(random.permutation(7**3)[:150], shape)
    values = random.integers(-2, 3, (150, groups * inputs)).astype("bfloat16")
    kernel = random.integers(-2, 3, (3, 3, 3, inputs, groups * outputs)).astype("bfloat16")
    x = phi.sparse_coo(sites, values, (*shape, groups * inputs))

    def on(backend):
        with phi.options(backends=[backend]):
            return results("sparse_conv3d", (x, kernel), window | {"groups": groups})

    for found, wanted in zip(on("cpu"), on("reference"), strict=True):
        np.testing.assert_array_equal(found.numpy().astype(np.float32), wanted.numpy().astype(np.float32))
