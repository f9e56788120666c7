import os
import platform

import pytest
from cpu.workload import RELU


@pytest.mark.parametrize(
    ("prelude", "environment", "cause"),
    [("import sys; sys.modules['numba'] = None", {}, "Numba does not load"), ("", {"NUMBA_DISABLE_JIT": "1"}, "JIT")],
)
def test_reference_serves_with_a_warning_when_numba_cannot(python, prelude, environment, cause):
    done = python("-c", prelude + RELU, **environment)
    assert done.stdout == "reference\n"
    assert "PluginWarning" in done.stderr
    assert cause in done.stderr


@pytest.mark.skipif(os.name != "posix", reason="sends a signal")
def test_ctrl_c_while_numba_sets_itself_up_leaves_the_backend_usable(python, tmp_path):
    script = """
import os, signal, sys, time, phikernels as phi
signal.signal(signal.SIGINT, signal.default_int_handler)
def interrupt_once(event, arguments, sent=[]):
    if event == "import" and arguments[0] == "numba.cpython.unicode_support" and not sent:
        sent.append(os.kill(os.getpid(), signal.SIGINT))
        time.sleep(0.05)
phi.explain("relu", [1.0])
sys.addaudithook(interrupt_once)
try:
    phi.ops.relu([1.0])
except KeyboardInterrupt:
    print("interrupted")
"""
    assert python("-c", script + RELU, NUMBA_CACHE_DIR=str(tmp_path)).stdout.split() == ["interrupted", "cpu"]


EVERY_HALF = """
import numpy as np, phikernels as phi
for dtype in ("float16", "bfloat16"):
    x = np.arange(2**16, dtype=np.uint16).view(dtype)
    for y in (np.zeros_like(x), x, np.roll(x, 1), np.random.default_rng(0).permutation(x)):
        with np.errstate(all="ignore"), phi.options(backends=["cpu"]):
            wanted = (x.astype(np.float32) + y.astype(np.float32)).astype(dtype)
            np.testing.assert_array_equal(phi.ops.add(x, y).data.astype(np.float32), wanted.astype(np.float32))
    x = np.arange(2**16, dtype=np.uint16).view(dtype).reshape(-1, 1)
    for scale in (0.3, 2**-9 * 1.5, 77.0):
        weight, edges = np.full(len(x), scale, dtype), np.arange(len(x))
        with np.errstate(all="ignore"), phi.options(backends=["cpu"]):
            wanted = (x.astype(np.float32) * np.float32(weight[0])).astype(dtype)
            found, _ = phi.ops.graph_send_ue_recv(x, weight, edges, edges)
            np.testing.assert_array_equal(found.data.astype(np.float32), wanted.astype(np.float32))
print("exact")
"""


@pytest.mark.parametrize("processor", [{}, {"NUMBA_CPU_NAME": "generic"}], ids=["native", "generic"])
def test_every_half_value_widens_and_rounds_exactly(python, processor):
    assert python("-c", EVERY_HALF, **processor).stdout == "exact\n"


@pytest.mark.skipif(platform.machine() != "x86_64", reason="compiles for x86")
def test_128_bit_vectors_give_the_right_results(python):
    arguments = ["-m", "phikernels", "check", "--backend", "cpu", "--op", "sparse_conv3d", "--effort", "0"]
    assert "4 passed" in python(*arguments, NUMBA_CPU_NAME="generic").stdout
