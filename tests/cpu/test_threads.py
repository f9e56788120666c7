import _thread
import gc
import os
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cpu import workload
from cpu.workload import TESTS

import phikernels as phi
from phikernels.core.devices import CPU
from phikernels.dispatcher.context import Context
from phikernels_cpu.primitives import scatter
from phikernels_cpu.runtime import threads


@pytest.fixture(scope="module")
def quiet_run():
    return workload.digest(threads=1)


def test_work_that_is_shared_among_threads_agrees_with_reference():
    with phi.options(backends=["cpu"], threads=3, verify=True), phi.trace() as traced:
        for call in workload.calls():
            workload.results(*call)
    assert len(traced) == 19


@pytest.mark.parametrize("count", [2, 3, 7])
def test_the_bits_do_not_depend_on_the_number_of_threads(quiet_run, count):
    assert workload.digest(count) == quiet_run


def test_callers_on_many_threads_get_the_same_bits(quiet_run):
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(workload.digest, [2, 2, 3, 3])) == {quiet_run}


def test_threads_may_race_to_the_first_call(python, quiet_run):
    script = """
from concurrent.futures import ThreadPoolExecutor
from cpu import workload
print(*set(ThreadPoolExecutor(8).map(workload.digest, [2] * 8)))
"""
    assert python("-c", script, **TESTS).stdout.split() == [quiet_run]


@pytest.mark.parametrize("method", ["fork", "spawn"] if hasattr(os, "fork") else ["spawn"])
def test_a_child_process_works_while_its_parent_is_busy(python, quiet_run, method):
    script = f"""
import multiprocessing, threading
from cpu import workload
workload.digest()
threading.Thread(target=workload.digest).start()
with multiprocessing.get_context({method!r}).Pool(1) as pool:
    print(pool.apply_async(workload.digest).get(120))
"""
    assert python("-c", script, **TESTS).stdout.split() == [quiet_run]


def test_kernels_still_run_while_the_interpreter_shuts_down(python, quiet_run):
    script = "import atexit; from cpu import workload; workload.digest(); "
    script += "atexit.register(lambda: print(workload.digest()))"
    assert python("-c", script, **TESTS).stdout.split() == [quiet_run]


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs processor affinity")
def test_a_process_bound_to_one_processor_starts_no_thread(python):
    script = """
import os, threading
os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
from cpu import workload
workload.digest(threads=None)
print(threading.active_count())
"""
    assert python("-c", script, PHIKERNELS_THREADS="", **TESTS).stdout.split() == ["1"]


def interrupt():
    _thread.interrupt_main()
    threading.Event().wait(0.01)


def run_out_of_memory():
    raise MemoryError("no room")


@pytest.mark.parametrize(
    ("on_caller", "fail", "error"), [(True, interrupt, KeyboardInterrupt), (False, run_out_of_memory, MemoryError)]
)
def test_a_failure_abandons_the_remaining_jobs_and_waits_for_those_that_have_started(
    quiet_run, ctrl_c_raises, on_caller, fail, error
):
    both_started, started, finished = threading.Barrier(2, timeout=60), [], []

    def job(number):
        if number < 2:
            both_started.wait()
            if (threading.current_thread() is threading.main_thread()) == on_caller:
                fail()
        started.append(number)
        threading.Event().wait(0.2 if number < 2 else 0.01)
        finished.append(number)

    with pytest.raises(error):
        threads.run_jobs(Context(CPU, 2), 2, job, zip(range(200)))
    assert 0 < len(started) < 100
    assert finished == started
    assert workload.digest() == quiet_run


def test_a_call_does_not_wait_for_a_helper_that_is_busy_elsewhere():
    release, done = threading.Event(), []
    busy = threads._pool(1).submit(release.wait, 20)
    threads.run_jobs(Context(CPU, 2), 2, done.append, zip(range(3)))
    assert not busy.done()
    release.set()
    assert done == [0, 1, 2]


@pytest.mark.parametrize(
    "failing", [{"caller"}, {"helper"}, {"caller", "helper"}], ids=lambda failing: "+".join(sorted(failing))
)
def test_an_error_on_any_thread_reaches_the_caller_and_frees_the_arrays_with_no_collection(failing):
    both_started, arrays = threading.Barrier(2, timeout=60), []

    def job(number):
        scratch = np.empty(10)
        arrays.append(weakref.ref(scratch))
        both_started.wait()
        if ("caller" if threading.current_thread() is threading.main_thread() else "helper") in failing:
            run_out_of_memory()

    gc.disable()
    try:
        with pytest.raises(MemoryError, match="no room"):
            threads.run_jobs(Context(CPU, 2), 2, job, zip(range(2)))
        assert [array() for array in arrays] == [None, None]
    finally:
        gc.enable()


@pytest.mark.parametrize("count", [2, 3, 16])
def test_sorts_rulebooks_and_sums_give_the_same_bits_when_even_small_work_is_shared(monkeypatch, count):
    serial = workload.digest(1, side=26)
    monkeypatch.setattr(threads, "WORK_PER_THREAD", 100)
    monkeypatch.setattr(scatter, "SMALL_CALL", 0)
    assert workload.digest(count, side=26) == serial
