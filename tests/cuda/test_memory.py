"""Where device memory comes from, how much a call takes, and when it is given back."""

import contextlib
import itertools
import math
import weakref

import numpy as np
import pytest
from cuda_shim import fake_cupy
from cuda_shim.support import no_collector, on_gpu, scene, training_step
from ops.support import K3, flat, line

import phikernels as phi
from phikernels import ops
from phikernels_cuda.place import GPU
from phikernels_cuda.primitives import windows


def test_rulebooks_die_with_their_sites_without_the_cycle_collector(machine):
    with no_collector():
        ops.sparse_conv3d(ops.sparse_maxpool(line(8, {0: 1}).to("gpu"), kernel_sizes=(1, 1, 2))[0], K3, subm=True)
        assert machine.bytes_held == 0 < machine.most_bytes_held


@pytest.mark.parametrize("subm", [False, True])
def test_memory_may_run_out_at_any_allocation_and_is_freed_and_the_next_call_works(machine, subm):
    with no_collector():
        for successes in itertools.count():
            x = line(4, {0: 1, 1: 2}).to("gpu")
            machine.allocations_left = successes
            try:
                phi.vjp("sparse_conv3d", x, K3, subm=subm)[1](np.ones((2, 1), np.float32))
                break
            except MemoryError:
                assert flat(ops.sparse_conv3d(x, K3, subm=subm)[0]) == ([210, 21] if subm else [21, 2])
            del x
            assert machine.bytes_held == 0
    assert successes > 20


def test_an_output_larger_than_the_device_and_a_bad_index_are_ordinary_errors(cupy):
    x = on_gpu(np.ones((1, 2**16)), "float64")
    with pytest.raises(MemoryError):
        ops.graph_send_recv(x, [0], [0], out_size=2**20)
    with pytest.raises(phi.OutOfRangeError, match=r"dst_index\[1\] is -1"):
        ops.graph_send_recv(x, [0, 0], on_gpu([0, -1], "int32"))
    assert set(flat(ops.graph_send_recv(x, [0, 0], [0, 0])[0])) == {2}


def test_under_another_allocator_nothing_comes_from_cupys_pool_and_all_is_given_back(machine):
    owners = weakref.WeakValueDictionary()

    def allocate(nbytes):
        owners[len(sizes)] = owner = np.empty(nbytes + 256, np.uint8)
        sizes.append(nbytes)
        return owner.ctypes.data + -owner.ctypes.data % 256, owner

    sizes, expected = [], list(map(flat, training_step()()))
    machine.most_bytes_held = machine.bytes_held = 0
    with GPU.using_allocator(0, allocate):
        gradients = training_step()()
        assert machine.most_bytes_held == 0
        elsewhere = on_gpu([1], place="gpu:1")
    assert machine.most_bytes_held == elsewhere.data.nbytes
    assert list(map(flat, gradients)) == expected and len(owners) >= len(gradients)
    del gradients
    assert not owners


def lend(shape, dtype):
    block = np.empty(math.prod(shape) * dtype.itemsize + 256, np.uint8)
    owner = np.ndarray(shape, dtype, block, -block.ctypes.data % 256)
    return owner.ctypes.data, owner


def test_a_borrowing_call_reads_the_lenders_memory_and_returns_the_lenders_array(machine):
    start, matrix = lend((2, 3), np.dtype("float32"))
    matrix[...] = [[1, -2, 3], [-4, 5, 6]]
    with GPU.borrowing(1, 77, lend):
        out = ops.relu(GPU.wrap(1, start, (3, 2), (1, 3), matrix.dtype, matrix))
    address, owner = GPU.unwrap(out.data)
    assert (address, owner.tolist()) == (owner.ctypes.data, [[1, 0], [0, 5], [3, 6]])
    assert (machine.log, machine.most_bytes_held) == ([("launch", "relu", 1, 77)], 0)
    assert GPU.unwrap(on_gpu([1]).data) is None


def test_memory_that_runs_out_inside_a_sort_raises_the_lenders_error_and_is_freed(machine):
    class LendersError(RuntimeError):
        pass

    def allocate(shape, dtype):
        if shape == (fake_cupy.SORT_SCRATCH_BYTES,):
            raise LendersError
        start, owner = lend(shape, dtype)
        owners[id(owner)] = owner
        return start, owner

    x, edges, owners = on_gpu([1, 2]), on_gpu([1, 0], "int64"), weakref.WeakValueDictionary()
    with no_collector():
        with contextlib.suppress(LendersError), GPU.borrowing(0, 0, allocate):
            ops.graph_send_recv(x, edges, edges)
            pytest.fail("the sort took no scratch memory")
        assert not owners


def test_softmax_takes_memory_for_its_rows_and_not_for_its_segments(machine):
    x, ids = on_gpu([0, 5, 0]), on_gpu([9_999_999, 4, 9_999_999], "int64")
    out, pullback = phi.vjp("segment_softmax", x, ids, num_segments=10**7)
    assert (flat(out), flat(pullback(on_gpu([4, 1, 0]))[0])) == ([0.5, 1, 0.5], [1, 0, -1])
    assert machine.most_bytes_held < 1000


def test_too_many_pairs_are_refused_before_memory_is_taken_for_them(machine):
    grid = (1, 48, 48, 48)
    x = phi.sparse_coo(np.indices(grid, np.int32).reshape(4, -1), np.ones((48**3, 1), np.float32), (*grid, 1)).to("gpu")
    with pytest.raises(phi.InvalidArgumentError, match="2,147,483,647"):
        ops.sparse_maxpool(x, kernel_sizes=32, paddings=31, strides=1)
    assert machine.most_bytes_held < 64 * 48**3


def test_the_limit_on_pairs_counts_those_that_a_submanifold_layer_really_has(machine, monkeypatch):
    monkeypatch.setattr(windows, "MAX_PAIRS", 5)
    _, pullback = phi.vjp("sparse_conv3d", line(9, {0: 1, 1: 2, 5: 3}).to("gpu"), K3, subm=True)
    assert flat(pullback(np.ones((3, 1), np.float32))[1]) == [1, 6, 2]
    with pytest.raises(phi.InvalidArgumentError, match="7 pairs, past the limit of 5"):
        ops.sparse_conv3d(line(9, {0: 1, 1: 2, 2: 3}).to("gpu"), K3, subm=True)


def test_the_gradient_of_a_large_kernel_keeps_only_the_pairs_that_exist(machine):
    x = line(2000, dict.fromkeys(range(0, 2000, 100), 1)).to("gpu")
    _, pullback = phi.vjp("sparse_conv3d", x, np.ones((1, 1, 127, 1, 1), np.float32), subm=True)
    before = machine.bytes_held
    assert flat(pullback(x.values)[1]) == [0] * 63 + [20] + [0] * 63
    assert machine.bytes_held - before < 4 * 127 * 20


def step_along_a_sparse_table(backend, taps, rows, dtype, groups):
    random, own = np.random.default_rng(0), np.arange(rows)
    table = np.hstack([[own * 7 + each, random.permutation(rows), (own + each) % (rows - 9)] for each in range(3)])
    x, kernel = (random.integers(-3, 4, shape).astype(dtype) for shape in ((rows, 4), (1, 1, taps, 4 // groups, 2)))
    with phi.options(backends=[backend]):
        out, pullback = phi.vjp("table_conv", x, kernel, table, out_size=rows, groups=groups)
        return [flat(each) for each in (out, *pullback(x[:, :2])[:2])]


@pytest.mark.parametrize(("dtype", "groups"), [("float32", 1), ("float16", 2)])
class TestAConvolutionAlongANearlyEmptyTable:
    taps, rows = 7**4, 300

    def test_agrees_with_reference(self, cupy, dtype, groups):
        case = self.taps, self.rows, dtype, groups
        assert step_along_a_sparse_table("cuda", *case) == step_along_a_sparse_table("reference", *case)

    def test_takes_memory_for_its_pairs_and_not_for_every_tap(self, machine, dtype, groups):
        step_along_a_sparse_table("cuda", self.taps, self.rows, dtype, groups)
        assert 0 < machine.most_bytes_held < 4 * self.taps * self.rows // 8


def test_what_is_cached_on_sites_and_on_an_index_is_bounded(machine):
    x, edges = scene(200, 1, "float32").to("gpu"), on_gpu([1, 0], "int32").freeze()
    for each in range(1, 21):
        ops.sparse_conv3d(x, np.ones((3, 3, 3, 1, 1), np.float32), dilations=each, subm=True)
        ops.graph_send_recv(x.values, edges, edges, out_size=2000 + each)
    one_rulebook, one_sorted_index = 28 * 4 * 200, 8 * 2020
    assert machine.bytes_held < (32 * x.indices.data.nbytes + one_rulebook) + (2**16 + one_sorted_index)
