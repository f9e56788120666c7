"""A call that is ten times as large costs about ten times as much, in memory and in steps of Python."""

import cProfile
import tracemalloc

import numpy as np
import pytest
from ops.calls import WITH_SAMPLES, large_calls, with_gradients
from ops.support import tensors_in

import phikernels as phi

# A cost that is quadratic grows by 10 for each byte of the call.
ALLOWED_GROWTH = 2


def costs_per_byte(call):
    """Return the peak memory and the number of function calls, for each byte of the inputs, outputs and gradients."""
    tracemalloc.start()
    try:
        with cProfile.Profile() as profile:
            results = with_gradients(call)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    tensors = tensors_in((*call.map_tensors(phi.tensor).tensors.values(), *results))
    size = sum(part.data.nbytes for each in tensors for part in (each, *each._structure))
    return np.array([peak, sum(entry.callcount for entry in profile.getstats())]) / size


@pytest.mark.parametrize("op", WITH_SAMPLES)
def test_ten_times_the_rows_cost_about_ten_times_as_much(op, backend):
    scale = 0.002 if backend == "cuda" else 0.01
    with phi.options(threads=1):
        # Whatever a first call compiles or loads is not part of the measure.
        for call in large_calls(op, scale) + large_calls(op, 10 * scale):
            with_gradients(call)
        for small, large in zip(large_calls(op, scale), large_calls(op, 10 * scale), strict=True):
            memory, steps = costs_per_byte(large) / costs_per_byte(small)
            assert memory < ALLOWED_GROWTH, large.attrs
            assert steps < ALLOWED_GROWTH, large.attrs
