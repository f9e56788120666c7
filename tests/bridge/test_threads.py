"""Kernels run on torch's own threads."""

import subprocess
import sys
import threading

import pytest
import torch
from bridge import acme

import phikernels as phi
import phikernels.torch as pt
from phikernels_cpu.runtime import threads

pytestmark = [
    pytest.mark.usefixtures("host_only"),
    pytest.mark.skipif(sys.platform != "linux", reason="other builds of torch may have no OpenMP"),
]


def op_that_shares(job):
    def kernel(ctx, x):
        threads.run_jobs(ctx, ctx.threads, job, zip(range(ctx.threads)))
        return x.data + 0

    acme.op("shared")(lambda x: x).kernel(kernel)
    return pt.acme.shared


def test_jobs_run_on_torchs_threads_unless_the_options_name_another_number(scratch_registry):
    all_started, names = threading.Barrier(3, timeout=60), []
    op = op_that_shares(lambda _: names.append((all_started.wait(), threading.current_thread().name)[1]))
    torch.set_num_threads(3)
    op(torch.ones(1))
    torch.set_num_threads(2)
    with phi.options(threads=3):
        op(torch.ones(1))
    assert len(set(names[:3])) == 3
    assert [sum(name.startswith("phikernels") for name in part) for part in (names[:3], names[3:])] == [0, 2]


def test_an_error_on_one_of_torchs_threads_reaches_the_caller(scratch_registry):
    both_started, caller = threading.Barrier(2, timeout=60), threading.get_ident()

    def job(_):
        both_started.wait()
        if threading.get_ident() != caller:
            raise MemoryError("no room")

    torch.set_num_threads(2)
    with pytest.raises(MemoryError, match="no room"):
        op_that_shares(job)(torch.ones(1))


FORKED = """
import multiprocessing, torch, phikernels.torch as pt

def total():
    return float(pt.relu(torch.ones(4_000_000)).sum())

torch.set_num_threads(2)
print(total())
with multiprocessing.get_context("fork").Pool(1) as pool:
    print(pool.apply_async(total).get(60), total())
"""

IMPORTED_IN_THE_CHILD = """
import os, signal, torch

torch.set_num_threads(2)
x = torch.ones(4_000_000)
if not os.fork():
    signal.alarm(60)
    import phikernels.torch as pt

    pt.relu(x)
    if os.fork():
        print("forked again", flush=True)
    os._exit(0)
os.wait()
"""

INTERRUPTED = """
import signal, sys, torch, phikernels.torch as pt

torch.set_num_threads(2)
x, dropped = torch.ones(1_000_000), []
pt.relu(x)
sys.unraisablehook = dropped.append
signal.signal(signal.SIGALRM, signal.default_int_handler)
for number in range(300):
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.001 + number * 2e-6)
        while not dropped:
            pt.relu(x)
    except KeyboardInterrupt:
        pass
print(len(dropped), float(pt.relu(x).sum()))
"""


@pytest.mark.parametrize(
    ("script", "printed"),
    [(FORKED, "4000000.0 4000000.0 4000000.0"), (IMPORTED_IN_THE_CHILD, "forked again"), (INTERRUPTED, "0 1000000.0")],
    ids=["fork", "import after a fork", "signals"],
)
def test_forks_and_signals_work_as_without_them(script, printed):
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=300)
    assert done.stdout.split() == printed.split(), done.stderr
