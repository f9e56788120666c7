"""What holds for every op, gradient ops included."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from ops.agreement import assert_agrees_with_reference
from ops.calls import (
    DIFFERENTIABLE,
    EVERY_OP,
    FORWARD,
    WITH_SAMPLES,
    calls_of,
    dtypes_of,
    large_calls,
    seeded_calls,
    upstream_gradients,
    with_gradients,
)
from ops.support import bits, flattened, tensors_in

import phikernels as phi
from phikernels.core import lists
from phikernels.core.dtypes import is_floating
from phikernels.core.metas import fits
from phikernels.dispatcher.calls import as_tuple
from phikernels.registry.discovery import find_op
from phikernels.registry.links import Role, link_of


@pytest.mark.parametrize("op", EVERY_OP)
def test_every_built_in_op_has_calls_to_try(op):
    assert op in WITH_SAMPLES or op in FORWARD
    assert len(list(seeded_calls(op, 2))) == 2


@pytest.mark.parametrize("op", EVERY_OP)
def test_agrees_with_reference_and_with_infer_and_leaves_its_inputs_alone(op, backend):
    definition = find_op(op)

    @given(calls_of(op))
    def check(call):
        own = call.repeatable().map_tensors(phi.tensor)
        unwritten = {name: value for name, value in own.tensors.items() if name not in definition.mutates}
        before, outputs = bits(tuple(unwritten.values())), as_tuple(own.run_in_place())
        assert bits(tuple(unwritten.values())) == before
        for output, meta in zip(flattened(outputs), flattened(call.infer()), strict=True):
            assert output is meta or fits(output.meta, meta)
        pairs = itertools.product(
            lists.labelled(definition.outputs, outputs), lists.labelled(unwritten, unwritten.values())
        )
        for (output_name, _, output), (input_name, _, value) in pairs:
            assert definition.views.get(output_name) == input_name or not np.shares_memory(output.data, value.data)
        if backend != "reference":
            assert_agrees_with_reference(outputs, call)

    check()


def dot(tensors, arrays):
    pairs = zip(tensors_in(tensors), tensors_in(arrays), strict=True)
    return sum(np.sum(tensor.values.numpy() * array) for tensor, array in pairs)


def loss_after_moving(call, name, directions, step, upstream):
    moves = iter(directions)
    moved = lists.mapped(lambda value: value.with_values(value.data + step * next(moves)), call.tensors[name])
    outputs = dict(zip(find_op(call.op).outputs, as_tuple(call.with_argument(name, moved).run()), strict=True))
    return dot(tuple(outputs[each] for each in upstream), tuple(upstream.values()))


@pytest.mark.parametrize("op", [op for op in DIFFERENTIABLE if "float64" in dtypes_of(op)])
def test_gradients_match_finite_differences(op, backend):
    rng, step, compared = np.random.default_rng(0), 1e-7, 0
    for call in seeded_calls(op, 12, "float64", "smooth"):
        call = call.map_tensors(phi.tensor)
        outputs, pullback = call.vjp()
        upstream = upstream_gradients(op, outputs, lambda *shape: rng.normal(size=shape))
        for (name, value), gradient in zip(call.tensors.items(), pullback(*upstream.values()), strict=True):
            if not any(is_floating(each.dtype) for each in tensors_in(value)):
                assert gradient is None, name
                continue
            directions = [rng.normal(size=each.data.shape) for each in tensors_in(value)]
            above, here, below = (loss_after_moving(call, name, directions, by, upstream) for by in (step, 0, -step))
            # A gradient op that finds a maximum by equality jumps when one side of the equality moves alone.
            if op in FORWARD and abs(above + below - 2 * here) > step:
                continue
            slope = 0 if gradient is None else dot(gradient, directions)
            assert slope == pytest.approx((above - below) / (2 * step), rel=1e-5, abs=1e-5), name
            compared += gradient is not None
    assert compared >= 12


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
    "reversed": lambda array: np.flip(np.flip(array).copy()) if array.ndim else array,
    "misaligned": misaligned,
    "read-only": lambda array: np.broadcast_to(array, array.shape),
    "byte-swapped": lambda array: array.astype(array.dtype.newbyteorder()),
    "frozen": lambda array: phi.tensor(array).freeze(),
    "integers as lists": lambda array: array.tolist() if array.dtype.kind == "i" else array,
    **{dtype: as_integer(dtype) for dtype in ("int8", "uint8", "int16", "uint32", "uint64")},
}


UNWRITABLE = ("read-only", "frozen")


def disguised(value, guise):
    if isinstance(value, phi.Rulebook):
        return value
    value = phi.tensor(value)
    match value.layout:
        case phi.Layout.DENSE:
            return guise(value.data)
        case phi.Layout.SPARSE_COO:
            return phi.sparse_coo(guise(value.indices.numpy()), guise(value.data), value.shape)
        case phi.Layout.SPARSE_CSR:
            return phi.sparse_csr(guise(value.crows.numpy()), guise(value.cols.numpy()), guise(value.data), value.shape)
        case phi.Layout.RAGGED:
            return phi.ragged(guise(value.data), offsets=[guise(level.numpy()) for level in value.levels])
    return phi.tensor(guise(value.data), layout=value.layout)


def value_bits(outputs):
    """Sites come back in the width that they were given in, so they compare as numbers."""
    return [(bits(each.values), [part.numpy().tolist() for part in each._structure]) for each in tensors_in(outputs)]


@pytest.mark.parametrize("op", EVERY_OP)
def test_views_byte_orders_and_other_integer_types_give_the_same_bits(op, backend):
    mutates = find_op(op).mutates
    for call in seeded_calls(op, 2):
        expected = value_bits(call.run())
        for name, guise in GUISES.items():
            changed = call.repeatable().map_tensors(lambda value, guise=guise: disguised(value, guise))
            if mutates and name in UNWRITABLE:
                with pytest.raises(phi.InvalidArgumentError, match=f"{mutates[0]}.* is written in place"):
                    changed.run_in_place()
                continue
            outputs = dict(zip(find_op(op).outputs, as_tuple(changed.run_in_place()), strict=True))
            assert value_bits(tuple(outputs.values())) == expected, name
            for written in outputs.keys() & mutates:
                assert bits(lists.mapped(phi.tensor, changed.tensors[written])) == bits(outputs[written]), name


@pytest.mark.parametrize("op", FORWARD)
def test_a_broadcast_upstream_gradient_is_not_read_as_if_packed(op, backend):
    sources = link_of(find_op(FORWARD[op])).sources
    names = [name for name, source in zip(find_op(op).inputs, sources, strict=True) if source.role is Role.GRADIENT]
    for call, name in itertools.product(seeded_calls(op, 2), names):
        broadcast = lists.mapped(lambda each: np.broadcast_to(each.dtype.type(2), each.shape), call.tensors[name])
        results = [bits(call.with_argument(name, each).run()) for each in (broadcast, lists.mapped(np.copy, broadcast))]
        assert results[0] == results[1]


@pytest.mark.parametrize("op", WITH_SAMPLES)
def test_any_thread_count_gives_the_same_bits(op, backend):
    # Only `cpu` has threads to wake, and it takes a large call to wake them.
    for call in large_calls(op, 0.2 if backend == "cpu" else 0.003):
        results = []
        for threads in (1, 2, 3):
            with phi.options(threads=threads):
                # New sites each time, so that their rulebook is built under this thread count too.
                results.append(with_gradients(call.map_tensors(lambda value: disguised(value, np.copy))))
        assert bits(results[0]) == bits(results[1]) == bits(results[2])
        assert_agrees_with_reference(results[0][: len(find_op(op).outputs)], call)
