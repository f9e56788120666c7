import os
import platform
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from cpu.workload import peak_bytes, there_and_back

import phikernels as phi
import phikernels_cpu

GUARDED_RUN = Path(__file__).with_name("guarded_run.py")
AVX2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+f16c"}

needs_mprotect = pytest.mark.skipif(os.name != "posix", reason="needs mprotect")


def every_loop():
    sources = (file.read_text() for file in Path(phikernels_cpu.__file__).parent.glob("loops/*.py"))
    return sorted(name for source in sources for name in re.findall(r"@Loop\ndef (\w+)", source))


@needs_mprotect
def test_a_fence_stops_a_read_one_element_too_far():
    script = "import guarded_run, numpy; a = guarded_run.fenced(numpy.ones(3), True); "
    script += "print(numpy.lib.stride_tricks.as_strided(a, (4,)).sum())"
    assert subprocess.run([sys.executable, "-c", script], cwd=GUARDED_RUN.parent, capture_output=True).returncode < 0


@needs_mprotect
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_no_loop_touches_memory_outside_its_arrays(python, dtype):
    only_in_float32 = [] if dtype == "float32" else ["add_by_id", "add_narrow_rows", "take_narrow_rows"]
    assert sorted(python(GUARDED_RUN, dtype).stdout.split() + only_in_float32) == every_loop()


@needs_mprotect
def test_no_loop_on_integers_touches_memory_outside_its_arrays(python):
    assert {"find_modes", "gather_wins", "reduce_segments"} <= set(python(GUARDED_RUN, "int32").stdout.split())


@needs_mprotect
@pytest.mark.skipif(platform.machine() != "x86_64", reason="compiles for x86")
def test_code_limited_to_avx2_is_right_and_stays_in_bounds(python):
    assert python(GUARDED_RUN, "float32", **AVX2).stdout.split() == every_loop()


def plane(side):
    y, x = np.divmod(np.arange(side * side), side)
    return np.array([0 * x, 0 * x, y, x], np.int32)


@pytest.mark.parametrize("window", [{"subm": True}, {"strides": 2, "paddings": 1}])
def test_convolution_holds_no_buffer_of_pairs_by_channels(window):
    sites, values, kernel = plane(200), np.ones((40_000, 64), np.float32), np.ones((3, 3, 3, 64, 64), np.float32)

    def cold():
        return phi.ops.sparse_conv3d(phi.sparse_coo(sites, values, (1, 3, 200, 200, 64)), kernel, **window)

    with phi.options(backends=["cpu"], threads=2):
        out, rulebook = cold()
        assert peak_bytes(cold) < out.data.nbytes + 2 * rulebook.data.nbytes + 4 * kernel.nbytes


@pytest.mark.parametrize(("pool_type", "ties"), [("SUM", "all"), ("MEAN", "all"), ("MAX", "all"), ("MAX", "split")])
def test_a_graph_holds_no_buffer_of_edges_by_width(pool_type, ties):
    x, (src, dst) = np.ones((10_000, 64), np.float32), np.random.default_rng(0).integers(0, 10_000, (2, 200_000))
    # Splitting takes a bit for each element of a message, and a count for each element of the result.
    for_ties = len(src) * 64 // 8 + x.nbytes if ties == "split" else 0

    def step():
        there_and_back("graph_send_recv", x, src, dst, upstream=lambda out: x, pool_type=pool_type, ties=ties)

    with phi.options(backends=["cpu"], threads=2):
        assert peak_bytes(step) < 2 * x.nbytes + 2 * 4 * len(src) + for_ties


@pytest.mark.skipif(not os.environ.get("PHIKERNELS_HUGE"), reason="set PHIKERNELS_HUGE=1 to use 12 GB of memory")
def test_more_than_two_to_the_31_elements():
    rows, width = 2**25 + 3, 64
    x = np.zeros((rows, width), np.float16)
    x[-1], x[-2] = np.arange(width), 1
    last_two = (x[-1] + 1).tolist()
    with phi.options(backends=["cpu"]):
        assert phi.ops.relu(x).data[-1].tolist() == x[-1].tolist()
        assert phi.ops.mode(x)[0].data[-3:].tolist() == [0, 1, 0]

        (out, _), pullback = phi.vjp("graph_send_recv", x, [rows - 1, rows - 2], [0, 0], out_size=1)
        assert out.data[0].tolist() == last_two
        assert pullback(out)[0].data[-1].tolist() == last_two

        (out, _), pullback = phi.vjp("sequence_pool", phi.ragged(x, lengths=[rows - 2, 2]), pooltype="SUM")
        assert out.data[1].tolist() == last_two
        assert pullback(out)[0].data[-1].tolist() == last_two

        sites = np.zeros((4, rows), np.int32)
        sites[3] = np.arange(rows)
        line = phi.sparse_coo(sites, x, (1, 1, 1, rows, width))
        out, _ = phi.ops.sparse_maxpool(line, kernel_sizes=(1, 1, 2), strides=1)
        assert out.data[-1].tolist() == np.maximum(x[-1], 1).tolist()
        del out
        out, _ = phi.ops.sparse_conv3d(line, np.ones((1, 1, 3, width, 1), np.float16), subm=True)
        assert out.data[-1].tolist() == [sum(last_two)]
