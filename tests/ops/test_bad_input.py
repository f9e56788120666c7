"""One argument of a valid call is spoiled. The call gives reference's answer, or an error that names an argument."""

import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from ops.calls import EVERY_OP, calls_of, seeded_calls
from ops.support import INF, K3, NAN, assert_agree, column, line, on_reference

import phikernels as phi
from phikernels.discovery import find_op

NEVER_TENSORS = [
    "abc",
    b"abc",
    {"a": 1},
    object(),
    [[1, 2], [3]],
    [None],
    10**30,
    np.array(["1"]),
    np.zeros(2, "M8[s]"),
    len,
]
NEVER_ATTRIBUTES = [
    "abc",
    "",
    b"SUM",
    {},
    object(),
    [],
    (1, 1),
    [[1, 1, 1]],
    (1, None, 1),
    1j,
    np.ones((3, 3), int),
    10**400,
]

INTEGERS = [-(2**63), -(2**31) - 1, -(2**31), -2, -1, 0, 1, 2, 3, 5, 9, 40, 2**31, 2**32, 2**32 + 1, 2**63 - 1]
DTYPES = ["bool", "int8", "uint8", "int32", "uint64", "int64", "float16", "float32", "float64", "complex64"]
WORDS = ["sum", "Mean", "MIN", "max", "AVERAGE", "first", "LAST", "sqrt"]

scalars = st.sampled_from([*INTEGERS, None, True, False, 0.5, 2.0, -1.5, 1e-320, 1e300, NAN, INF, np.int8(2), *WORDS])
# No size is both legal and huge, since such a call is right to allocate what it asks for.
extents = st.sampled_from([-1, 0, 1, 1, 2, 3, 4, 2**20, 2**31 - 1, 2**31])
attribute_values = scalars | st.sampled_from(NEVER_ATTRIBUTES) | st.tuples(extents, extents, extents)


def reshaped(draw, array):
    shape = list(array.shape)
    change = draw(st.sampled_from(["resize", "insert", "drop"] if shape else ["insert"]))
    axis = draw(st.integers(0, max(len(shape) - 1, 0)))
    if change == "resize":
        shape[axis] = draw(st.sampled_from([0, 1, max(shape[axis] - 1, 0), shape[axis] + 1, shape[axis] * 2]))
    elif change == "insert":
        shape.insert(axis, draw(st.integers(0, 2)))
    else:
        del shape[axis]
    return np.resize(array, shape)


def retyped(draw, array):
    return array.astype(draw(st.sampled_from(DTYPES)))


def one_element_changed(draw, array):
    if array.dtype.kind != "i" or not array.size:
        return reshaped(draw, array)
    value = draw(st.sampled_from([*INTEGERS, int(array.max()) + 1, int(array.max()), int(array.min())]))
    changed = array.astype(array.dtype if abs(value) < 2**31 else np.int64)
    changed.flat[draw(st.integers(0, array.size - 1))] = value
    return changed


def spoiled_array(draw, array):
    with np.errstate(all="ignore"):
        return draw(st.sampled_from([one_element_changed, reshaped, retyped]))(draw, array)


def spoiled_sparse(draw, x):
    sites, values, shape = x.indices.numpy(), x.data, list(x.shape)
    part = draw(st.sampled_from(["sites", "sites", "repeat", "order", "grid", "values"]))
    if part == "values":
        return x.with_values(spoiled_array(draw, values))
    if part == "sites":
        sites = spoiled_array(draw, sites)
    elif part == "repeat":
        sites, values = np.hstack([sites, sites[:, :1]]), np.vstack([values, values[:1]])
    elif part == "order":
        sites = sites[:, ::-1]
    else:
        shape[draw(st.integers(0, 3))] = draw(extents)
    return phi.sparse_coo(sites, values, shape, check=draw(st.sampled_from([False, False, True])))


def spoiled_ragged(draw, x):
    if draw(st.booleans()):
        return x.with_values(spoiled_array(draw, x.data))
    return phi.ragged(x.data, offsets=[*x.levels[:-1], spoiled_array(draw, x.offsets.numpy())])


def spoiled_tensor(draw, call, name):
    value = call.tensors[name]
    if value is None or not draw(st.integers(0, 3)):
        strangers = [None, 1, 2.5, [], line(3, {1: 1}), phi.ragged(column([1]), lengths=[1]), *call.tensors.values()]
        with on_reference():
            strangers.append(phi.ops.sparse_conv3d(line(3, {1: 1}), K3)[1])
        return strangers[draw(st.integers(0, len(strangers) - 1))]
    value = phi.tensor(value)
    if value.layout is phi.Layout.SPARSE_COO:
        return spoiled_sparse(draw, value)
    if value.layout is phi.Layout.RAGGED:
        return spoiled_ragged(draw, value)
    return spoiled_array(draw, value.numpy())


def assert_names(error, names):
    message = re.sub(r"^\w+: ", "", str(error))
    assert any(re.search(rf"\b{name}\b", message) for name in names), error


def outcome(call):
    try:
        return call.run(), None
    except phi.PhiError as error:
        return None, error


@pytest.mark.parametrize("op", EVERY_OP)
def test_a_spoiled_argument_gives_references_answer_or_an_error_that_names_an_argument(op, backend):
    definition = find_op(op)
    names = [*definition.inputs, *definition.inputs, *definition.defaults]

    @given(calls_of(op, ["float32"], ["coarse"]), st.sampled_from(names), st.data())
    def check(call, name, data):
        try:
            value = spoiled_tensor(data.draw, call, name) if name in call.tensors else data.draw(attribute_values)
        except phi.InvalidArgumentError as error:
            assert re.search("indices|values|shape|offsets", str(error)), error
            return
        call = call.with_argument(name, value)
        result, error = outcome(call)
        with on_reference():
            expected, expected_error = outcome(call)
        if error:
            assert_names(error, [*names, "indices"])
            assert expected_error, f"reference has an answer, but {backend} says {error}"
        else:
            assert not expected_error, f"{backend} has an answer, but reference says {expected_error}"
            assert_agree(result, expected)

    check()


@pytest.mark.parametrize("op", EVERY_OP)
def test_a_value_of_the_wrong_kind_is_refused_by_its_own_name(op):
    (call,), definition = seeded_calls(op, 1), find_op(op)
    for names, values in ((definition.inputs, NEVER_TENSORS), (definition.defaults, NEVER_ATTRIBUTES)):
        for name in names:
            for value in values:
                with pytest.raises(phi.InvalidArgumentError, match=f"^{op}: ") as caught:
                    call.with_argument(name, value).run()
                assert_names(caught.value, [name])
