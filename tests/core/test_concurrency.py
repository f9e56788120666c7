import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from core.mocks import X, add_backend, register, run_python, scale_kernel, server
from ops.calls import seeded_calls
from ops.support import bits

import phikernels as phi
from phikernels.dispatcher import settings


@pytest.fixture
def restless_threads():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


def test_eight_threads_get_a_quiet_runs_bits_while_another_registers_kernels(scale, restless_threads):
    def twin_kernel(ctx, x, *, factor):
        return x.data * factor

    def job():
        for _ in range(20):
            assert [bits(call.run()) for call in calls] == expected
            assert scale(X, factor=2).numpy().tolist() == [2, 4]

    register(scale_kernel)
    calls = [next(seeded_calls(op, 1)) for op in ("sparse_conv3d", "graph_send_recv", "mode")]
    expected = [bits(call.run()) for call in calls]
    with ThreadPoolExecutor(8) as pool:
        jobs = [pool.submit(job) for _ in range(8)]
        while not all(each.done() for each in jobs):
            # Whatever the other threads are planning, no plan outlives a change.
            register(twin_kernel, "reference")
            register(twin_kernel, override=True)
            assert phi.explain("scale", X).kernel.function is twin_kernel
            phi.unregister_kernel(twin_kernel)
            add_backend("rival", 21)
            assert server(factor=2) == "rival"
            add_backend("rival", 19)
            assert server(factor=2) == "acme"
        for each in jobs:
            each.result()


def test_threads_that_race_to_fill_a_cache_all_get_one_entry():
    frozen, barrier = phi.tensor(X).freeze(), threading.Barrier(4)
    with ThreadPoolExecutor(4) as pool:
        entries = list(pool.map(lambda _: frozen.cached("key", lambda: [barrier.wait()]), range(4)))
    assert all(entry is entries[0] for entry in entries)


def test_threads_that_race_to_the_first_call_of_a_process_all_get_the_answer():
    source = """
        import threading, phikernels as phi
        from concurrent.futures import ThreadPoolExecutor
        barrier = threading.Barrier(8)
        def job(_):
            barrier.wait()
            with phi.trace() as calls:
                return phi.ops.mode([1.0, 2.0, 2.0])[0].numpy().item(), calls[0].key.backend
        print(set(ThreadPoolExecutor(8).map(job, range(8))))
    """
    assert run_python(source) == "{(2.0, 'cpu')}"


@pytest.mark.parametrize("stage", ["probe", "supports", "kernel"])
def test_ctrl_c_leaves_the_library_usable_from_any_thread(scale, stage):
    pending = {stage}

    def reach(name):
        if name in pending:
            pending.clear()
            raise KeyboardInterrupt

    phi.register_backend(phi.Backend("slow", place="cpu", probe=lambda: reach("probe")))
    register(lambda ctx, x: reach("kernel") or x.data.copy(), "slow", supports=lambda x: reach("supports"))
    before = settings.current()
    with pytest.raises(KeyboardInterrupt), phi.options(threads=1), phi.trace() as calls:
        scale(X)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(server).result(timeout=60) == "slow"
    assert np.array_equal(scale(X), X)
    assert (settings.current(), calls) == (before, [])
