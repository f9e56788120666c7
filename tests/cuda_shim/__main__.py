"""Runs a module with the host shim in place of a GPU: `python -m cuda_shim MODULE [ARGUMENTS]`."""

import runpy
import sys
import time
from types import SimpleNamespace

import numpy as np

import cuda_shim
from cuda_shim import fake_cupy


class TimingEvent(fake_cupy.Event):
    def __init__(self, *, disable_timing=False):
        super().__init__(disable_timing=disable_timing)

    def record(self):
        self.time = time.perf_counter()

    def synchronize(self):
        pass


def offer_what_the_benchmark_needs(cupy):
    """The backend may not use these, so the tests' stand-in for CuPy lacks them."""
    machine = fake_cupy.machine

    def free_all_blocks():
        machine.most_bytes_held = machine.bytes_held

    pool = SimpleNamespace(free_all_blocks=free_all_blocks, total_bytes=lambda: machine.most_bytes_held)
    cupy.get_default_memory_pool = lambda: pool
    cupy.asarray, cupy.empty_like, cupy.matmul = np.asarray, np.empty_like, np.matmul
    cupy.cuda.Event, cupy.cuda.get_elapsed_time = TimingEvent, lambda start, end: 1000 * (end.time - start.time)


with cuda_shim.installed() as module:
    offer_what_the_benchmark_needs(module)
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
