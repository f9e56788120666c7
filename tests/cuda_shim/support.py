"""Inputs and comparisons that the CUDA tests share."""

import contextlib
import gc

import numpy as np
import pytest
from ops.support import K3, assert_agree, bits, line, on_reference

import phikernels as phi
from cuda_shim import fake_cupy
from phikernels import ops
from phikernels_cuda.place import GPU
from phikernels_cuda.runtime import blas, devices


def normal(shape, dtype, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


def small_integers(shape, dtype, top=4):
    """Sums of these are exact in any order, and ties are common."""
    return np.random.default_rng(0).integers(-top, top + 1, shape).astype(dtype)


def scene(sites, channels, dtype, grid=(2, 5, 6, 7)):
    cells = np.random.default_rng(1).choice(np.prod(grid), sites, replace=False)
    return phi.sparse_coo(np.unravel_index(cells, grid), normal((sites, channels), dtype), (*grid, channels))


def with_gradients(op, tensors, attrs):
    outputs, pullback = phi.vjp(op, *tensors, **attrs)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    return *outputs, *pullback(small_integers(outputs[0].values.shape, outputs[0].dtype))


def assert_matches_reference(op, *tensors, variant=None, **attrs):
    """Forward and backward, and with the same bits when the shim runs blocks and threads in the opposite order."""
    with on_reference():
        expected = with_gradients(op, tensors, attrs)
    runs = []
    for fake_cupy.machine.backwards in (True, False):
        with phi.options(backends=["cuda"], prefer={f"{op}*": f"cuda/{variant}"} if variant else {}):
            runs.append(with_gradients(op, [fresh(tensor) for tensor in tensors], attrs))
    assert_agree(runs[0], expected)
    assert bits(runs[0]) == bits(runs[1])


def fresh(tensor):
    """Without the rulebooks that an earlier run left on it."""
    if isinstance(tensor, phi.Tensor) and tensor.layout is phi.Layout.SPARSE_COO:
        return phi.sparse_coo(tensor.indices.numpy(), tensor.values, tensor.shape)
    return tensor


def on_gpu(values, dtype="float32", place="gpu"):
    return phi.tensor(values, dtype=dtype, place=place)


def training_step(place="gpu"):
    """A function that runs every family forward and backward, on inputs that stay on the device."""
    x, kernel = line(6, {0: 1, 1: 2, 4: 3}).to(place), on_gpu(K3, place=place)
    src, dst = (on_gpu(ends, "int64", place).freeze() for ends in ([0, 1, 2], [1, 1, 0]))
    sequences = phi.ragged(x.values, lengths=[2, 1])
    coarse, _ = ops.sparse_maxpool(line(6, {0: 1, 1: 2, 4: 3}), kernel_sizes=(1, 1, 3))
    calls = [
        ("sparse_conv3d", (x, kernel), {"subm": True}),
        ("sparse_conv3d", (x, kernel), {"strides": (1, 1, 2)}),
        ("sparse_maxpool", (x,), {"kernel_sizes": (1, 1, 2)}),
        ("sparse_conv3d_inverse", (coarse.to(place), kernel, x), {"strides": (1, 1, 3)}),
        ("graph_send_recv", (x.values, src, dst), {"pool_type": "MEAN"}),
        ("graph_send_ue_recv", (x.values, x.values, src, dst), {"pool_type": "MAX"}),
        ("segment_softmax", (x.values, dst), {"num_segments": 2}),
        ("sequence_pool", (sequences,), {}),
        ("sequence_pool", (sequences,), {"pooltype": "MAX"}),
        ("mode", (x.values,), {"axis": 0}),
        ("add", (x, x), {}),
        ("relu", (x,), {}),
    ]

    def step():
        gradients = []
        for op, tensors, attrs in calls:
            outputs, pullback = phi.vjp(op, *tensors, **attrs)
            gradients.append(pullback((outputs[0] if isinstance(outputs, tuple) else outputs).values)[0])
        return gradients

    return step


@contextlib.contextmanager
def capturing(machine):
    """As torch.cuda.graph does, on a stream of its own. The shim fails on any wait meanwhile."""
    machine.capturing.add(99)
    with GPU.using_stream(0, 99):
        yield
    machine.capturing.clear()


@contextlib.contextmanager
def no_collector():
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def skip_unless_the_machine_runs(variant):
    """The shim runs every variant, but a real machine may have an old GPU or no cuBLAS."""
    if devices.least_usable_capability() < 80 or (variant == "cublas" and not blas.is_installed()):
        pytest.skip(f"this machine cannot run the variant {variant}")
