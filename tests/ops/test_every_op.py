"""What holds for every op, gradient ops included."""

import itertools
import random

import numpy as np
import pytest
from hypothesis import given
from ops.calls import DIFFERENTIABLE, EVERY_OP, Call, Draw, calls_of, seeded_calls
from ops.support import assert_agree, bits, on_reference

import phikernels as phi
from phikernels.core.metas import fits
from phikernels.dispatcher.calls import as_tuple


def test_every_built_in_op_has_its_random_calls():
    assert {op for op in dir(phi.ops) if getattr(phi.ops, op).__module__.startswith("phikernels.")} == set(EVERY_OP)


@pytest.mark.parametrize("op", EVERY_OP)
def test_agrees_with_reference_and_with_infer_and_leaves_its_inputs_alone(op, backend):
    @given(calls_of(op))
    def check(call):
        inputs = tuple(value if value is None else phi.tensor(value) for value in call.tensors.values())
        before, outputs = bits(inputs), as_tuple(call.run())
        assert bits(inputs) == before
        for output, meta in zip(outputs, as_tuple(phi.infer(op, *inputs, **call.attrs)), strict=True):
            assert output is meta or fits(output.meta, meta)
        for output, each in itertools.product(filter(None, outputs), filter(None, inputs)):
            assert not np.shares_memory(output.data, each.data)
        if backend != "reference":
            with on_reference():
                assert_agree(outputs, call.run())

    check()


@pytest.mark.parametrize("op", DIFFERENTIABLE)
def test_gradients_match_finite_differences(op, backend):
    rng, step = np.random.default_rng(0), 1e-7

    def loss(call, name, direction, upstream):
        value = phi.tensor(call.tensors[name])
        moved = call.with_argument(name, value.with_values(value.data + direction))
        return np.sum(as_tuple(moved.run())[0].data * upstream)

    for call in seeded_calls(op, 12, "float64", "smooth"):
        outputs, pullback = phi.vjp(op, *call.tensors.values(), **call.attrs)
        upstream = rng.normal(size=as_tuple(outputs)[0].data.shape)
        for name, gradient in zip(call.tensors, pullback(upstream), strict=True):
            assert (gradient is None) == (name in ("src_index", "dst_index", "segment_ids", "target"))
            if gradient is not None:
                direction = rng.normal(size=gradient.shape)
                rise = loss(call, name, step * direction, upstream) - loss(call, name, -step * direction, upstream)
                assert np.sum(gradient.numpy() * direction) == pytest.approx(rise / (2 * step), rel=1e-5, abs=1e-5)


def misaligned(array):
    shifted = np.ndarray(array.shape, array.dtype, np.empty(array.nbytes + 1, np.uint8), 1)
    shifted[...] = array
    return shifted


def as_integer(dtype):
    def convert(array):
        fitting = array.dtype.kind == "i" and (array == array.astype(dtype)).all()
        return array.astype(dtype) if fitting else array

    return convert


GUISES = {
    "every other element": lambda array: np.stack([array, array * 0 + 9], axis=-1)[..., 0],
    "transposed": lambda array: array.T.copy().T,
    "reversed": lambda array: np.flip(np.flip(array).copy()),
    "misaligned": misaligned,
    "read-only": lambda array: np.broadcast_to(array, array.shape),
    "byte-swapped": lambda array: array.astype(array.dtype.newbyteorder()),
    "frozen": lambda array: phi.tensor(array).freeze(),
    "integers as lists": lambda array: array.tolist() if array.dtype.kind == "i" else array,
    **{dtype: as_integer(dtype) for dtype in ("int8", "uint8", "int16", "uint32", "uint64")},
}


def disguised(value, guise):
    if value is None or isinstance(value, phi.Rulebook):
        return value
    value = phi.tensor(value)
    if value.layout is phi.Layout.SPARSE_COO:
        return phi.sparse_coo(guise(value.indices.numpy()), guise(value.data), value.shape)
    if value.layout is phi.Layout.RAGGED:
        return phi.ragged(guise(value.data), offsets=[guise(level.numpy()) for level in value.levels])
    return guise(value.data)


def value_bits(outputs):
    """Sites come back in the width that they were given in, so they compare as numbers."""
    tensors = [each for each in as_tuple(outputs) if each]
    return [(bits(each.values), [part.numpy().tolist() for part in each._structure]) for each in tensors]


@pytest.mark.parametrize("op", EVERY_OP)
def test_views_byte_orders_and_other_integer_types_give_the_same_bits(op, backend):
    for call in seeded_calls(op, 2):
        expected = value_bits(call.run())
        for name, guise in GUISES.items():
            changed = call.map_tensors(lambda value, guise=guise: disguised(value, guise))
            assert value_bits(changed.run()) == expected, name


@pytest.mark.parametrize("op", [op for op in EVERY_OP if op.endswith("_grad")])
def test_a_broadcast_upstream_gradient_is_not_read_as_if_packed(op, backend):
    for call in seeded_calls(op, 2):
        broadcast = np.broadcast_to(np.float32(2), call.tensors["out_grad"].shape)
        results = [bits(call.with_argument("out_grad", each).run()) for each in (broadcast, broadcast.copy())]
        assert results[0] == results[1]


def large_calls(rows):
    """Values whose sums depend on their order, in skewed segments."""
    draw = Draw(random.Random(0), "float32", "smooth")
    grid = (2, 6, 16, rows // 64)
    sites = np.unravel_index(draw.rng.permutation(3 * rows)[:rows], grid)
    features, kernel = draw.values(rows, 32), draw.values(3, 3, 3, 32, 17)
    x = phi.sparse_coo(np.array(sites), features, (*grid, 32))
    src, dst = (draw.rng.random((2, 8 * rows)) ** 4 * rows).astype(int)
    edges = {"src_index": src, "dst_index": dst}
    sequences = phi.ragged(features[src], lengths=np.bincount(dst))
    coarse, _ = phi.ops.sparse_maxpool(x, kernel_sizes=3, strides=2)
    return [
        Call("sparse_conv3d", {"x": x, "kernel": kernel}, {"subm": True}),
        Call("sparse_conv3d", {"x": x, "kernel": kernel}, {"strides": 2}),
        Call("sparse_conv3d", {"x": x, "kernel": draw.values(3, 3, 3, 1, 32)}, {"subm": True, "groups": 32}),
        Call("sparse_conv3d_inverse", {"x": coarse, "kernel": kernel, "target": x}, {"strides": 2}),
        Call("sparse_maxpool", {"x": x}, {"kernel_sizes": 3, "strides": 2}),
        Call("graph_send_recv", {"x": features} | edges, {"pool_type": "MEAN"}),
        Call("graph_send_ue_recv", {"x": features, "weight": draw.values(len(src))} | edges, {}),
        Call("sequence_pool", {"x": sequences}, {"pooltype": "SUM"}),
        Call("segment_softmax", {"x": draw.values(len(dst), 4), "segment_ids": dst}, {"num_segments": rows}),
        Call("mode", {"x": features.round(1)}, {}),
        Call("voxelize", {"points": features.reshape(-1, 4)}, {"voxel_size": 0.5, "origin": -2, "grid": 8}),
    ]


def with_gradients(call):
    # New sites each time, so that their rulebook is built under this thread count too.
    call = call.map_tensors(lambda value: disguised(value, np.copy))
    if call.op not in DIFFERENTIABLE:
        return as_tuple(call.run())
    outputs, pullback = phi.vjp(call.op, *call.tensors.values(), **call.attrs)
    return (*as_tuple(outputs), *pullback(np.sin(as_tuple(outputs)[0].data)))


def test_any_thread_count_gives_the_same_bits(backend):
    # Only `cpu` has threads to wake, and it takes a large call to wake them.
    for call in large_calls(8192 if backend == "cpu" else 256):
        results = []
        for threads in (1, 2, 3):
            with phi.options(threads=threads):
                results.append(with_gradients(call))
        assert bits(results[0]) == bits(results[1]) == bits(results[2]), call.op
        with on_reference():
            assert_agree(results[0][0], as_tuple(call.run())[0])
