"""One argument of a valid call is spoiled. The call gives reference's answer, or an error that names an argument."""

import contextlib
import math
import re

import numpy as np
import pytest
from hypothesis import given, note
from hypothesis import strategies as st
from ops.agreement import assert_agrees_with_reference
from ops.calls import EVERY_OP, Call, calls_of, seeded_calls, usual_dtype
from ops.support import INF, K3, NAN, bits, column, line, on_reference, tensors_in

import phikernels as phi
from phikernels.core import attributes
from phikernels.dispatcher.analysis import analyse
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
    [[1, 1, 1]],
    (1, None, 1),
    np.ones((3, 3), int),
    10**400,
]
# Right only for an attribute that is a list of any length, and for a `phi.Scalar`.
SHORT_LISTS, COMPLEX = [[], (1, 1)], [1j]

INTEGERS = [-(2**63), -(2**31) - 1, -(2**31), -2, -1, 0, 1, 2, 3, 5, 9, 40, 2**31, 2**32, 2**32 + 1, 2**63 - 1]
DTYPES = ["bool", "int8", "uint8", "int32", "uint64", "int64", "float16", "float32", "float64", "complex64"]
WORDS = ["sum", "Mean", "MIN", "max", "AVERAGE", "first", "LAST", "sqrt", "cpu", "cpu:1", "int32", "float64", "U3"]

SCALARS = [*INTEGERS, None, True, False, 0.5, 2.0, -1.5, 1e-320, 1e300, NAN, INF, np.int8(2), *WORDS]
EXTENTS = [-1, 0, 1, 1, 1, 2, 2, 3, 4, 2**20, 2**31 - 1, 2**31]

# A valid call is right to allocate what it asks for, so one with more output elements than this is not run.
LARGE = 2**24


def canonical_attrs(call):
    return analyse(find_op(call.op), tuple(call.map_tensors(phi.tensor).tensors.values()), call.attrs).attrs


def spoiled_attribute(pick, call, name):
    if isinstance(old := canonical_attrs(call)[name], tuple) and pick.random() < 0.6:
        return tuple(pick.choices(EXTENTS, k=len(old)))
    return pick.choice(SCALARS + NEVER_ATTRIBUTES + SHORT_LISTS + COMPLEX)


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
        sites, values = np.hstack([sites, sites[:, :1]]), np.concatenate([values, values[:1]])
    elif part == "order":
        sites = sites[:, ::-1]
    else:
        shape[pick.randrange(len(sites))] = pick.choice(EXTENTS)
    return phi.sparse_coo(sites, values, shape, check=pick.random() < 0.2)


def spoiled_csr(pick, x):
    parts = [x.crows.numpy(), x.cols.numpy(), x.data, np.array(x.shape)]
    at = pick.randrange(len(parts))
    parts[at] = spoiled_array(pick, parts[at])
    return phi.sparse_csr(*parts)


def spoiled_ragged(pick, x):
    if pick.random() < 0.5:
        return x.with_values(spoiled_array(pick, x.data))
    return phi.ragged(x.data, offsets=[*x.levels[:-1], spoiled_array(pick, x.offsets.numpy())])


def spoiled_list(pick, call, members):
    at = pick.randrange(len(members))
    changed = pick.choice([[], members[at : at + 1] * 2, *[[spoiled_tensor(pick, call, members[at])]] * 3])
    return [*members[:at], *changed, *members[at + 1 :]]


def spoiled_tensor(pick, call, value):
    if value is None or pick.random() < 0.2:
        strangers = [None, 1, 2.5, [], line(3, {1: 1}), phi.ragged(column([1]), lengths=[1]), *call.tensors.values()]
        with on_reference():
            strangers.append(phi.ops.sparse_conv3d(line(3, {1: 1}), K3)[1])
        return pick.choice(strangers)
    if isinstance(value, list):
        return spoiled_list(pick, call, value)
    value = phi.tensor(value)
    if value.layout is phi.Layout.SPARSE_CSR:
        return spoiled_csr(pick, value)
    if value.layout is phi.Layout.SPARSE_COO:
        return spoiled_sparse(pick, value)
    if value.layout is phi.Layout.RAGGED:
        return spoiled_ragged(pick, value)
    return spoiled_array(pick, value.numpy())


def assert_names(error, names):
    assert any(re.search(rf"\b{name}\b", str(error)) for name in names), error


def outcome(call):
    """Return the result or the error. A call that fails must leave what it writes in place as it was."""
    call = call.repeatable()
    written = tuple(call.tensors[name] for name in find_op(call.op).mutates)
    written = tuple(phi.tensor(each) for each in tensors_in(written) if isinstance(each, np.ndarray | phi.Tensor))
    before = bits(written)
    try:
        return call.run_in_place(), None
    except phi.PhiError as error:
        assert bits(written) == before
        return None, error


def is_valid_and_large(call):
    try:
        shapes = [meta.values.shape for meta in tensors_in(call.infer())]
    except phi.PhiError:
        return False
    return any(None not in shape and math.prod(shape) > LARGE for shape in shapes)


def check_spoiled(pick, call, name, parameters):
    try:
        is_tensor = name in call.tensors
        value = spoiled_tensor(pick, call, call.tensors[name]) if is_tensor else spoiled_attribute(pick, call, name)
    except phi.InvalidArgumentError as error:
        assert_names(error, ["indices", "values", "shape", "offsets", "crows", "cols"])
        return
    note(f"{name} = {value!r}")
    call = call.with_argument(name, value)
    if is_valid_and_large(call):
        return
    result, error = outcome(call)
    if error is None:
        assert_agrees_with_reference(result, call)
        return
    with on_reference():
        _, expected_error = outcome(call)
    assert type(error) is type(expected_error), f"{error}; but reference: {expected_error}"
    # Unchecked sites are reported as `sparse_coo` would have.
    assert_names(error, [*parameters, "indices"])


@pytest.mark.parametrize("op", EVERY_OP)
def test_a_spoiled_argument_gives_references_answer_or_an_error_that_names_an_argument(op, backend):
    parameters = find_op(op).signature.parameters

    # Hypothesis's own choices favour the first of each list, where this sweep wants them all alike.
    @given(calls_of(op, [usual_dtype(op)], ["coarse"]), st.randoms(use_true_random=True))
    def check(call, pick):
        for name in parameters:
            check_spoiled(pick, call, name, parameters)

    check()


@pytest.mark.parametrize(("terms", "agrees"), [([0.1, 0.2, -0.3], True), ([0.1e-15, 0.2e-15, -0.25e-15], False)])
def test_zero_agrees_with_a_tiny_sum_only_if_its_terms_are_large(terms, agrees):
    call = Call.of("sequence_pool", ([phi.ragged(column(terms, "float64"), lengths=[3])], {"pooltype": "SUM"}))
    with on_reference():
        total, _ = call.run()
    assert 1e-17 < total.data.item() < 1e-16
    with contextlib.nullcontext() if agrees else pytest.raises(AssertionError, match="expected"):
        assert_agrees_with_reference((total.with_values([[0.0]]), None), call)


def test_zero_agrees_with_shares_of_a_tied_maximum_that_cancel():
    x, src, dst = np.ones(1), np.zeros(3, int), np.arange(3)
    out, count = phi.ops.graph_send_recv(x, src, dst, pool_type="MAX", out_size=3)
    known = {"x": x, "src_index": src, "dst_index": dst, "out": out, "dst_count": count}
    call = Call.of("graph_send_recv_grad", ([], known | {"out_grad": np.array([0.1, 0.2, -0.3]), "pool_type": "MAX"}))
    with on_reference():
        assert 0 < call.run().data.item() < 1e-16
    assert_agrees_with_reference(phi.tensor([0.0]), call)


def values_of_the_wrong_kind(calls, name):
    definition = find_op(calls[0].op)
    if name in definition.annotations.list_inputs:
        not_lists = [value for value in NEVER_TENSORS if not isinstance(value, list)]
        return [*not_lists, np.ones((2, 2)), *([*calls[0].tensors[name], value] for value in [*NEVER_TENSORS, None])]
    if name in definition.inputs:
        return NEVER_TENSORS
    seen = [canonical_attrs(call)[name] for call in calls]
    has_any_length = len({len(value) for value in seen if isinstance(value, tuple)}) > 1
    is_scalar = definition.annotations.converters.get(name) is attributes.scalar
    return NEVER_ATTRIBUTES + ([] if has_any_length else SHORT_LISTS) + ([] if is_scalar else COMPLEX)


@pytest.mark.parametrize("op", EVERY_OP)
def test_a_value_of_the_wrong_kind_is_refused_by_its_own_name(op):
    calls = list(seeded_calls(op, 8))
    for name in find_op(op).signature.parameters:
        for value in values_of_the_wrong_kind(calls, name):
            with pytest.raises(phi.InvalidArgumentError, match=f"^{op}: ") as caught:
                calls[0].with_argument(name, value).run()
            assert_names(caught.value, [name])
