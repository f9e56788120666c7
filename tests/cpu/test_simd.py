import doctest
import platform

import numba
import numpy as np
import pytest

from phikernels_cpu import loops, simd
from phikernels_cpu.simd.compiler import Loop


def test_the_example_in_the_introduction_runs():
    failed, attempted = doctest.testmod(simd)
    assert (failed, attempted) == (0, 8)


@Loop
def list_steps(out, start, stop, step):
    count = 0
    for value in range(start, stop, step):
        out[count] = value
        count += 1
    return count


@pytest.mark.parametrize("bounds", [(0, 7, 3), (0, 6, 3), (4, 4, 1), (5, 2, 1), (5, -1, -2), (2, 5, -1), (-3, 2, 1)])
def test_range_in_a_loop_is_pythons(bounds):
    out = np.empty(10, np.int64)
    assert out[: list_steps(out, *bounds)].tolist() == list(range(*bounds))


@Loop
def extremes(narrow, number, fraction):
    return min(narrow[0], number), max(narrow[0], number, 3), max(fraction, number)


@pytest.mark.parametrize("number", [-(2**40), 0, 2**40])
def test_min_and_max_in_a_loop_are_pythons(number):
    assert extremes(np.array([-5], np.int32), number, 0.5) == (min(-5, number), max(-5, number, 3), max(0.5, number))


def test_a_name_that_is_no_file_of_loops_is_an_absent_attribute():
    assert [hasattr(loops, name) for name in ("sums", "erf", "__wrapped__", "a.b")] == [True, False, False, False]


def test_the_users_own_numba_functions_compile_as_usual():
    list_steps(np.empty(1, np.int64), 0, 1, 1)
    assert numba.njit(lambda count: (np.arange(count) * 2).sum() + len(range(count)))(4) == 16


@pytest.mark.skipif(platform.machine() != "x86_64", reason="compiles for AVX2")
@pytest.mark.parametrize("dtype", ["float32", "float64", "int64"])
def test_keeping_some_lanes_is_not_compiled_to_a_masked_store(python, dtype):
    script = f"""
import numpy as np
from phikernels_cpu.loops import strips
from phikernels_cpu.simd.compiler import Loop, assembly
from phikernels_cpu.simd.kinds import Pointer, element_type
from phikernels_cpu.simd.vectors import leading, load, store, where

def keep_greater(x, out, strip):
    columns = leading(strip, 8)
    new, old = load(x, 0, columns), load(out, 0, columns)
    store(out, 0, where((new > old) | (new == old + old), new, old), columns)

dtype = np.dtype("{dtype}")
print(assembly(Loop(keep_greater), (*[Pointer(element_type(dtype))] * 2, strips.for_elements(dtype, 8))))
"""
    code = python("-c", script, NUMBA_CPU_NAME="znver3", NUMBA_CPU_FEATURES="+avx,+avx2,+fma").stdout
    assert "blendv" in code
    assert "maskmov" not in code
