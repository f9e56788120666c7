"""`phikernels compile`."""

import os
import subprocess
import sys

import pytest
from cpu.workload import TESTS

# The other widths are listed here and not compiled, which would take half a minute.
AHEAD_THEN_TRAIN = """
import numpy as np, phikernels as phi
from cpu import workload
from phikernels.cli import compile as command
from phikernels_cpu import loops
from phikernels_cpu.simd.compiler import Loop, variants

compiled_for, compile_other_widths, ahead = Loop.compiled_for, loops.strips.compile_other_widths, set()
def list_other_widths():
    Loop.compiled_for = lambda *variant: ahead.add(variant)
    compile_other_widths()
    Loop.compiled_for = compiled_for
loops.strips.compile_other_widths = list_other_widths
for task in command.tasks_for(["cpu"], {"float32"}):
    assert command.attempt(task) is None, task
ahead |= set(variants)

with phi.options(backends=["cpu"], threads=2):
    for width, side in ((5, 12), (16, 60), (96, 12), (200, 12), (256, 30)):
        for call in workload.calls(width, side):
            workload.results(*call)
print(len(ahead), *(f"{loop.function.__name__}{signature}" for loop, signature in set(variants) - ahead))
"""


def test_training_at_any_width_meets_only_variants_that_are_compiled_ahead(python):
    count, *missed = python("-c", AHEAD_THEN_TRAIN, **TESTS).stdout.split()
    assert missed == []
    assert int(count) > 50


SOFTMAX = """
import numpy as np, phikernels as phi
from phikernels.registry.discovery import find_backend
phi.ops.segment_softmax(np.ones((1, {width}), np.float32), [0], num_segments=1)
"""


def test_the_other_widths_of_a_loop_reach_the_disk(python, tmp_path):
    python("-c", SOFTMAX.format(width=3) + "find_backend('cpu').precompile()", NUMBA_CACHE_DIR=str(tmp_path))
    assert python("-c", SOFTMAX.format(width=64), NUMBA_CACHE_DIR=str(tmp_path)).stderr == ""


PLUGIN = """
import os, phikernels as phi

def note(line):
    with open("log", "a") as log:
        print(line, file=log)

@phi.hookimpl
def phikernels_backends():
    return [phi.Backend("acme", place="cpu", api_version=1, precompile=lambda: note("precompile"))]

@phi.hookimpl
def phikernels_load_kernels(backend):
    if backend != "acme":
        return

    @phi.register_kernel("relu", backend="acme", layout="any", dtypes=["float16", "float32", "float64"])
    def relu(ctx, x):
        if x.dtype == "float16":
            raise RuntimeError("[/b] no compiler")
        if x.dtype == "float64":
            os._exit(1)
        note("relu")
        return x.data.clip(0)

    @phi.register_kernel("relu_grad", backend="acme", layout="any", dtypes=["float32"], variant="slow", priority=-1)
    def slow_relu_grad(ctx, out, out_grad):
        note("slow_relu_grad")
        return out_grad.data * (out.data > 0)

    @phi.register_kernel("relu_grad", backend="acme", layout="any", dtypes=["float32"])
    def relu_grad(ctx, out, out_grad):
        note("relu_grad")
        return out_grad.data * (out.data > 0)
"""


@pytest.fixture
def compile_acme(tmp_path):
    (tmp_path / "acme_plugin.py").write_text(PLUGIN)
    (info := tmp_path / "acme-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: acme\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[phikernels]\nacme = acme_plugin\n")

    def run(dtype, backend="acme"):
        command = [sys.executable, "-m", "phikernels", "compile", "--backend", backend, "--dtype", dtype]
        environment = os.environ | {"PHIKERNELS_THREADS": "2"}
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=300)
        return done.returncode, done.stdout + done.stderr

    return run


def test_a_plugins_kernels_variants_and_precompile_function_are_all_called(compile_acme, tmp_path):
    assert compile_acme("float32") == (0, "acme: 3 kernels are ready\n")
    assert set((tmp_path / "log").read_text().split()) == {"relu", "relu_grad", "slow_relu_grad", "precompile"}


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["float16"], 1, "FAILED relu (acme, float16): RuntimeError: [/b] no compiler"),
        (["float64"], 1, "a compiling process was killed"),
        (["int8"], 1, "there is no kernel to compile for int8"),
        (["flaot32"], 2, "flaot32"),
        (["float32", "acne"], 2, "acme"),
    ],
)
def test_what_goes_wrong_is_named(compile_acme, arguments, status, message):
    returned, output = compile_acme(*arguments)
    assert (returned, message in output, "Traceback" in output) == (status, True, False), output
