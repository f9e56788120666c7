"""Streams, and capture in a CUDA graph."""

import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cuda_shim import fake_cupy
from cuda_shim.support import capturing, on_gpu, scene, training_step
from ops.support import K3, flat

import phikernels as phi
from phikernels import ops
from phikernels_cuda import runtime
from phikernels_cuda.place import GPU
from phikernels_cuda.runtime import streams


def stream_waits(machine):
    """List each stream that waited, with the stream that it waited for."""
    return [entry[1:] for entry in machine.log if entry[0] == "stream waits"]


def test_calls_run_on_the_device_of_their_inputs_and_the_stream_that_was_lent(machine):
    step = training_step("cuda:1")
    with GPU.using_stream(1, 77):
        assert {str(gradient.place) for gradient in step()} == {"gpu:1"}
    assert {entry[2:] for entry in machine.log if entry[0] == "launch"} == {(1, 77)}
    assert (runtime.current_device(), GPU.stream(1).ptr) == (0, 0)


def test_a_sorted_index_is_awaited_by_another_stream_and_outlives_its_work(machine):
    x, edges = on_gpu([1, 2]), on_gpu([1, 0], "int32").freeze()
    with GPU.using_stream(0, 11):
        ops.graph_send_recv(x, edges, edges)
    machine.log.clear()
    with GPU.using_stream(0, 22):
        ops.graph_send_recv(x, edges, edges)
    assert ("stream waits", 22, 11) in machine.log
    machine.log.clear()
    del edges
    assert (11, 22) in stream_waits(machine) and not machine.waits()


def test_results_are_the_same_on_another_stream(cupy):
    step = training_step()
    expected = list(map(flat, step()))
    with cupy.cuda.Stream(non_blocking=True):
        assert list(map(flat, step())) == expected


READERS = {
    "a kernel": lambda index: ops.graph_send_recv(on_gpu([1, 2]), index, [0, 0]),
    "a download": lambda index: index.numpy(),
    "a cast": lambda index: index.astype("int64"),
    "an export": lambda index: index.__dlpack__(),
    "the user": lambda index: index.data,
}


@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
def test_a_frozen_index_is_awaited_by_its_first_reader_and_outlives_that_readers_work(machine, read):
    with GPU.using_stream(0, 11):
        index = on_gpu([1, 0], "int32").freeze()
    with GPU.using_stream(0, 22):
        read(index), read(index)
    assert stream_waits(machine) == [(22, 11)]
    del index
    assert stream_waits(machine) == [(22, 11), (11, 22)]


def test_the_per_thread_streams_of_two_threads_are_told_apart(machine):
    def on_own_stream(work):
        with fake_cupy.Stream(ptr=2):
            return work()

    index = on_own_stream(on_gpu([1, 0], "int32").freeze)
    on_own_stream(index.numpy)
    assert not stream_waits(machine)
    with ThreadPoolExecutor(1) as other:
        other.submit(on_own_stream, index.numpy).result()
    assert stream_waits(machine) == [(2, 2)]
    del index
    assert stream_waits(machine)[1:] == [(1, 1)]


def test_an_index_does_not_keep_every_stream_that_has_read_it(machine, monkeypatch):
    monkeypatch.setattr(streams, "MOST_STREAMS", 3)
    index, alive = on_gpu([1, 0], "int32").freeze(), weakref.WeakSet()
    for handle in (11, 12, 13, 14):
        with fake_cupy.Stream(ptr=handle) as stream:
            alive.add(stream)
            index.numpy()
    assert {stream.ptr for stream in alive} == {13, 14}
    assert {(0, 11), (0, 12)} < set(stream_waits(machine))


def test_a_lent_stream_does_not_undo_the_users_choice(machine):
    usual, chosen = GPU.stream(0), fake_cupy.Stream().use()
    try:
        with GPU.using_stream(0, 77):
            assert GPU.stream(0).ptr == 77
        assert GPU.stream(0) is chosen
    finally:
        usual.use()


def test_torchs_default_stream_is_the_legacy_one_and_needs_no_event(machine):
    """CuPy may be set to read the handle 0 as the per-thread stream, 2."""
    x, edges = on_gpu([1, 2]), on_gpu([1, 0], "int32").freeze()
    ops.graph_send_recv(x, edges, edges)
    machine.log.clear()
    with GPU.using_stream(0, 0):
        ops.graph_send_recv(x, edges, edges)
    assert {(entry[0], entry[-1]) for entry in machine.log} == {("launch", 1)}


def test_no_producer_is_asked_to_export_to_the_per_thread_stream(machine):
    x = on_gpu([1, 2])
    with fake_cupy.Stream(ptr=2):
        GPU.from_dlpack(x)
        assert (machine.log[-1], GPU.stream(0).ptr) == (("import", 1), 2)


def test_warm_calls_of_every_family_can_be_captured(machine):
    step = training_step()
    expected = list(map(flat, step()))
    with capturing(machine):
        gradients = step()
    assert list(map(flat, gradients)) == expected


def test_a_call_that_must_wait_says_that_it_cannot_be_captured(machine):
    x, edges, sites = on_gpu([1, 2]), on_gpu([1, 0], "int32"), scene(9, 1, "float32").to("gpu")
    kernel = on_gpu(K3)
    calls = [
        (lambda: ops.graph_send_recv(x, edges, edges), "waits for the GPU"),
        (lambda: ops.sparse_conv3d(sites, kernel), "waits for the GPU"),
        (lambda: ops.add(x, np.ones(2, np.float32)), "copies an input from the host"),
    ]
    for call, cause in calls:
        with capturing(machine), pytest.raises(phi.InvalidArgumentError, match=f"{cause}, so it cannot be captured"):
            call()
        call()


def test_what_a_graph_builds_is_not_cached_and_what_it_reads_is_never_evicted(machine):
    x, edges = on_gpu([1, 2]), on_gpu([1, 0], "int32").freeze()
    ops.graph_send_recv(x, edges, edges, out_size=5000)
    with capturing(machine):
        for size in (5000, 3):
            ops.graph_send_recv(x, edges, edges, out_size=size)
    machine.log.clear()
    ops.graph_send_recv(x, edges, edges, out_size=3)
    assert "find_offsets" in machine.launches()
    for size in (9000, 9001, 9002):
        ops.graph_send_recv(x, edges, edges, out_size=size)
    # Offsets take 8 bytes for each output row. The latest are cached, and the graph's are still there.
    assert machine.bytes_held >= 8 * (9002 + 5000)
    del edges
    assert machine.bytes_held < 100


@pytest.mark.parametrize("reader", [22, 99], ids=["another stream", "the capturing stream"])
def test_an_index_that_is_dropped_during_a_capture_outside_any_call_does_not_spoil_it(machine, reader):
    with GPU.using_stream(0, 11):
        index = on_gpu([1, 0], "int32").freeze()
    with GPU.using_stream(0, reader):
        index.numpy()
    machine.capturing.add(99)
    del index
    assert machine.bytes_held == (8 if reader == 99 else 0)
    machine.capturing.clear()
    on_gpu([0], "int32").freeze()
    assert (stream_waits(machine)[-1], machine.bytes_held) == ((11, reader), 0)


def test_a_readback_arrives_later_with_no_wait_and_is_not_asked_for_during_a_capture(machine):
    values = on_gpu([3, 4]).data
    machine.log.clear()
    machine.is_busy = True
    readback = runtime.Readback(values)
    assert readback.peek() is None
    machine.is_busy = False
    with capturing(machine):
        assert readback.peek() is None
    assert readback.peek().tolist() == [3, 4] and not machine.waits()
