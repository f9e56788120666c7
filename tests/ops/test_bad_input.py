"""One argument of a valid call is spoiled. The call gives reference's answer, or an error that names an argument."""

import re

import numpy as np
import pytest
from hypothesis import given, note
from hypothesis import strategies as st
from ops.calls import EVERY_OP, calls_of, seeded_calls
from ops.support import INF, K3, NAN, assert_agree, column, line, on_reference

import phikernels as phi
from phikernels.registry.discovery import find_op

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

SCALARS = [*INTEGERS, None, True, False, 0.5, 2.0, -1.5, 1e-320, 1e300, NAN, INF, np.int8(2), *WORDS]
# No size is both legal and huge, since such a call is right to allocate what it asks for.
EXTENTS = [-1, 0, 1, 1, 1, 2, 2, 3, 4, 2**20, 2**31 - 1, 2**31]


def spoiled_attribute(pick, name):
    if name in ("paddings", "dilations", "strides", "kernel_sizes", "grid", "voxel_size") and pick.random() < 0.6:
        return tuple(pick.choices(EXTENTS, k=3))
    return pick.choice(SCALARS + NEVER_ATTRIBUTES)


def reshaped(pick, array):
    shape = list(array.shape)
    change = pick.choice(["resize", "insert", "drop"] if shape else ["insert"])
    axis = pick.randrange(len(shape) or 1)
    if change == "resize":
        shape[axis] = pick.choice([0, 1, max(shape[axis] - 1, 0), shape[axis] + 1, shape[axis] * 2])
    elif change == "insert":
        shape.insert(axis, pick.randint(0, 2))
    else:
        del shape[axis]
    return np.resize(array, shape)


def retyped(pick, array):
    return array.astype(pick.choice(DTYPES))


def one_element_changed(pick, array):
    if array.dtype.kind != "i" or not array.size:
        return reshaped(pick, array)
    least, greatest = int(array.min()), int(array.max())
    value = pick.choice(pick.choice([INTEGERS, [least - 1, least, greatest, greatest + 1]]))
    changed = array.astype(array.dtype if abs(value) < 2**31 else np.int64)
    changed.flat[pick.randrange(array.size)] = value
    return changed


def spoiled_array(pick, array):
    with np.errstate(all="ignore"):
        return pick.choice([one_element_changed, one_element_changed, reshaped, retyped])(pick, array)


def spoiled_sparse(pick, x):
    sites, values, shape = x.indices.numpy(), x.data, list(x.shape)
    part = pick.choice(["sites", "sites", "repeat", "order", "grid", "values"])
    if part == "values":
        return x.with_values(spoiled_array(pick, values))
    if part == "sites":
        sites = spoiled_array(pick, sites)
    elif part == "repeat":
        sites, values = np.hstack([sites, sites[:, :1]]), np.vstack([values, values[:1]])
    elif part == "order":
        sites = sites[:, ::-1]
    else:
        shape[pick.randrange(4)] = pick.choice(EXTENTS)
    return phi.sparse_coo(sites, values, shape, check=pick.random() < 0.2)


def spoiled_ragged(pick, x):
    if pick.random() < 0.5:
        return x.with_values(spoiled_array(pick, x.data))
    return phi.ragged(x.data, offsets=[*x.levels[:-1], spoiled_array(pick, x.offsets.numpy())])


def spoiled_tensor(pick, call, name):
    value = call.tensors[name]
    if value is None or pick.random() < 0.2:
        strangers = [None, 1, 2.5, [], line(3, {1: 1}), phi.ragged(column([1]), lengths=[1]), *call.tensors.values()]
        with on_reference():
            strangers.append(phi.ops.sparse_conv3d(line(3, {1: 1}), K3)[1])
        return pick.choice(strangers)
    value = phi.tensor(value)
    if value.layout is phi.Layout.SPARSE_COO:
        return spoiled_sparse(pick, value)
    if value.layout is phi.Layout.RAGGED:
        return spoiled_ragged(pick, value)
    return spoiled_array(pick, value.numpy())


def assert_names(error, names):
    assert any(re.search(rf"\b{name}\b", str(error)) for name in names), error


def outcome(call):
    try:
        return call.run(), None
    except phi.PhiError as error:
        return None, error


def check_spoiled(pick, call, name, parameters):
    try:
        value = spoiled_tensor(pick, call, name) if name in call.tensors else spoiled_attribute(pick, name)
    except phi.InvalidArgumentError as error:
        assert_names(error, ["indices", "values", "shape", "offsets"])
        return
    note(f"{name} = {value!r}")
    call = call.with_argument(name, value)
    result, error = outcome(call)
    with on_reference():
        expected, expected_error = outcome(call)
    assert type(error) is type(expected_error), f"{error}; but reference: {expected_error}"
    if error:
        # Unchecked sites are reported as `sparse_coo` would have.
        assert_names(error, [*parameters, "indices"])
    else:
        assert_agree(result, expected)


@pytest.mark.parametrize("op", EVERY_OP)
def test_a_spoiled_argument_gives_references_answer_or_an_error_that_names_an_argument(op, backend):
    parameters = find_op(op).signature.parameters

    # Hypothesis's own choices favour the first of each list, where this sweep wants them all alike.
    @given(calls_of(op, ["float32"], ["coarse"]), st.randoms(use_true_random=True))
    def check(call, pick):
        for name in parameters:
            check_spoiled(pick, call, name, parameters)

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
