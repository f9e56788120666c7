"""How often the host waits for the device, and what stays off the host."""

from collections import Counter

import numpy as np
import pytest
from cuda_shim.support import normal, on_gpu, scene
from ops.support import K3, flat, line

import phikernels as phi
from phikernels import ops
from phikernels.registry.schema import UNNEEDED
from phikernels_cuda.place import GPU


def unet_step(x, kernels):
    """Three levels, as in the example: two strided layers down, and their inverses up. Then every gradient."""
    pullbacks, kernels, skipped = [], iter(kernels), []

    def layer(op, x, *target, **window):
        out, pullback = phi.vjp(op, x, next(kernels), *target, **window)
        out, through_relu = phi.vjp("relu", out[0] if isinstance(out, tuple) else out)
        pullbacks.extend([pullback, through_relu])
        return out

    x = layer("sparse_conv3d", x, subm=True)
    for _ in range(2):
        skipped.append(x)
        x = layer("sparse_conv3d", layer("sparse_conv3d", x, strides=2, paddings=1), subm=True)
    while skipped:
        x = layer("sparse_conv3d", layer("sparse_conv3d_inverse", x, skipped.pop(), strides=2, paddings=1), subm=True)
    gradient = x.values
    for pullback in reversed(pullbacks):
        gradient = pullback(gradient)[0].values


def test_a_unet_step_waits_once_for_its_input_and_once_for_each_strided_layer(machine):
    # Enough sites that the cache's bound follows their size.
    host = scene(300, 2, "float32", grid=(1, 8, 20, 20))
    sites, values = on_gpu(host.indices.numpy(), "int32"), host.values.to("gpu")
    kernels = [on_gpu(normal((3, 3, 3, 2, 2), "float32") / 8) for _ in range(9)]
    machine.log.clear()
    x = phi.sparse_coo(sites, values, host.shape)
    unet_step(x, kernels)
    launches = Counter(machine.launches())
    assert (machine.waits(), launches["insert_cells"], launches.total()) == (3, 3, 120)
    machine.log.clear()
    unet_step(x, kernels)
    assert (machine.waits(), len(machine.launches())) == (0, 72)


@pytest.fixture
def downloads(cupy, monkeypatch):
    """The arrays that the framework copies to the host."""
    arrays, download = [], GPU.download
    monkeypatch.setattr(GPU, "download", lambda array: arrays.append(array) or download(array))
    return arrays


@pytest.mark.parametrize("dtype", ["int32", "uint8"])
def test_offsets_and_lengths_reach_the_host_only_to_name_a_fault(downloads, dtype):
    values = on_gpu([1, 2, 4])
    made = [
        phi.ragged(values, offsets=on_gpu([0, 1, 1, 3], dtype)),
        phi.ragged(values, lengths=on_gpu([1, 0, 2], dtype)),
    ]
    assert not downloads
    assert [flat(each.offsets) for each in made] == [[0, 1, 1, 3]] * 2
    for name, given, message in [
        ("offsets", [1, 3], "must start at 0"),
        ("offsets", [0, 2, 1, 3], "must not decrease"),
        ("offsets", [0, 2], "must end at 3"),
        ("offsets", [], "must start at 0"),
        ("lengths", [1, 1], "must add up to 3"),
    ]:
        with pytest.raises(phi.InvalidArgumentError, match=message):
            phi.ragged(values, **{name: on_gpu(given, dtype)})
    with pytest.raises(phi.InvalidArgumentError, match=r"lengths\[0\]"):
        phi.ragged(values, lengths=on_gpu([2**63 - 1, 2**63 - 1, 5], "int64"))


def test_a_plain_rulebook_reaches_the_host_only_to_name_a_fault(downloads):
    x = line(4, {0: 1, 1: 2}).to("gpu")

    def kernel_grad(*columns):
        table = on_gpu(np.transpose(columns), "int32")
        return ops.sparse_conv3d_grad(x, on_gpu(K3), table, on_gpu([[1], [10]]))[1]

    grad = kernel_grad((1, 1, 0), (0, 0, 0), (0, 1, 1))
    assert not downloads and flat(grad) == [21, 2, 0]
    for columns, message in [
        ([(0, 0, 0), (0, 0, 1)], "input row 0 occurs twice"),
        ([(0, 0, 1), (0, 1, 1)], "output row 1 occurs twice"),
        ([(3, 0, 0)], "tap 3"),
        ([(0, 0, 2)], "output row 2"),
    ]:
        with pytest.raises(phi.InvalidArgumentError, match=message):
            kernel_grad(*columns)


def test_equal_sites_are_compared_on_the_device_and_only_once(machine, downloads):
    x, y, other = (line(4, values).to("gpu") for values in ({0: 1, 1: 2}, {0: 3, 1: 4}, {0: 3, 2: 4}))
    machine.log.clear()
    sums = [ops.add(x, y), ops.add(x, y)]
    assert (machine.waits(), downloads) == (1, [])
    assert flat(sums[1]) == [4, 6]
    with pytest.raises(phi.InvalidArgumentError, match="sites"):
        ops.add(x, other)


@pytest.mark.parametrize(("dtype", "shape"), [("float16", (2, 3, 4, 5, 9)), ("complex128", (7, 3, 2)), ("bool", (30,))])
def test_a_sparse_tensor_becomes_dense_on_the_device(downloads, dtype, shape):
    grid = shape[: max(len(shape) - 1, 1)]
    values = np.arange(1, 1 + 11 * np.prod(shape[len(grid) :])).reshape(11, *shape[len(grid) :]).astype(dtype)
    host = phi.sparse_coo(np.unravel_index(np.arange(20, -1, -2), grid), values, shape)
    dense = host.to("gpu").to_dense()
    assert not downloads and dense.place == "gpu:0"
    np.testing.assert_array_equal(dense.numpy(), host.to_dense().numpy(), strict=True)


def test_unchecked_sites_do_not_become_dense(cupy):
    with pytest.raises(phi.OutOfRangeError, match="row 1"):
        phi.sparse_coo([[0, 3]], [1.0, 2.0], (3,), check=False).to("gpu").to_dense()


def test_a_ragged_tensor_is_padded_with_no_copy_of_its_values(downloads):
    dense = phi.ragged(on_gpu([1, 2, 4]), lengths=[[2, 0, 1], [2, 0, 1]]).to_dense()
    assert not [array for array in downloads if array.dtype == np.float32]
    assert dense.numpy().tolist() == [[[1, 2], [0, 0]], [[0, 0], [0, 0]], [[4, 0], [0, 0]]]


def test_weights_are_laid_out_once_for_each_pass_and_a_frozen_fused_layer_is_one_launch(machine):
    x, bias = scene(9, 4, "float32").to("gpu"), on_gpu(np.ones(4))
    as_a_layer_holds_it = phi.tensor(on_gpu(np.ones((4, 3, 3, 3, 4))).data.transpose((1, 2, 3, 4, 0)))
    assert not phi.explain("sparse_conv3d", x, as_a_layer_holds_it, subm=True).transforms
    frozen = as_a_layer_holds_it.freeze()
    for kernel, launches in [(frozen, ["convolve"]), (as_a_layer_holds_it, ["arrange_weights", "convolve"])]:
        for _ in range(2):
            machine.log.clear()
            ops.sparse_conv3d_fused(x, kernel, bias, x.values, subm=True, relu=True)
        assert machine.launches() == launches


@pytest.mark.parametrize(
    ("unneeded", "launches"),
    [("x_grad", ["sum_runs", "add_runs"]), ("kernel_grad", ["arrange_weights", "convolve"])],
)
def test_a_gradient_that_is_not_needed_is_not_computed(machine, unneeded, launches):
    x, kernel = scene(9, 1, "float32").to("gpu"), on_gpu(K3)
    for _ in range(2):
        machine.log.clear()
        phi.dispatch("sparse_conv3d_grad", x, kernel, None, x.values, subm=True, **{UNNEEDED: (unneeded,)})
    assert machine.launches() == launches
