import _thread
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from cpu import workload

import phikernels as phi
from phikernels.core.devices import CPU
from phikernels.dispatcher.context import Context
from phikernels_cpu.runtime import threads

TESTS = {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")])}


@pytest.fixture(scope="module")
def quiet_run():
    return workload.digest(threads=1)


def test_work_that_is_shared_among_threads_agrees_with_reference():
    with phi.options(backends=["cpu"], threads=3, verify=True), phi.trace() as traced:
        for call in workload.calls():
            workload.results(*call)
    assert len(traced) == 18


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


def test_ctrl_c_abandons_the_remaining_jobs_and_leaves_the_pool_usable(quiet_run, ctrl_c_raises):
    done, interrupted = [], threading.Event()

    def job(number):
        if threading.current_thread() is threading.main_thread():
            interrupted.set()
            _thread.interrupt_main()
        interrupted.wait()
        done.append(threading.Event().wait(0.01))

    with pytest.raises(KeyboardInterrupt):
        threads.run_jobs(Context(CPU, 2), 2, job, zip(range(1000)))
    assert len(done) < 1000
    assert workload.digest() == quiet_run


def test_an_error_on_a_helper_thread_reaches_the_caller():
    both_started = threading.Barrier(2, timeout=60)
    caller = threading.current_thread()

    def job(number):
        both_started.wait()
        if threading.current_thread() is not caller:
            raise MemoryError("no room")

    with pytest.raises(MemoryError, match="no room"):
        threads.run_jobs(Context(CPU, 2), 2, job, zip(range(2)))
