import numpy as np
import pytest
from hypothesis import given
from ops.calls import calls_of
from ops.support import INF, NAN, bits, column, flat, line

import phikernels as phi
from phikernels.ops import concat, full, split

pytestmark = pytest.mark.usefixtures("backend")

X = np.arange(12, dtype=np.float32).reshape(2, 6)


def as_lists(tensors):
    return [each.numpy().tolist() for each in tensors]


def test_concat_joins_along_the_first_axis_or_any_other():
    assert concat([[1, 2], [3]]).numpy().tolist() == [1, 2, 3]
    assert concat((column([1, 2]), column([3, 4])), axis=-1).numpy().tolist() == [[1, 3], [2, 4]]


@pytest.mark.parametrize("sections", [3, np.int8(3), np.array(3), [2, 2, 2], (2, -1, 2), np.array([2, 2, 2], np.uint8)])
def test_sections_is_a_number_of_parts_or_a_list_of_sizes(sections):
    assert as_lists(split(X, sections=sections, axis=1)) == [[[0, 1], [6, 7]], [[2, 3], [8, 9]], [[4, 5], [10, 11]]]


def test_a_list_of_one_size_is_not_a_number_of_parts():
    assert [len(split(X, sections=sections)) for sections in (2, [2])] == [2, 1]


@given(calls_of("concat"))
def test_split_undoes_concat(call):
    xs, axis = call.tensors["xs"], call.attrs["axis"]
    parts = split(call.run(), sections=[x.shape[axis] for x in xs], axis=axis)
    assert bits(parts) == bits([phi.tensor(x) for x in xs])


def test_a_label_is_kept_and_two_labels_are_refused():
    nchw, nhwc = (phi.tensor(np.ones((1, 2, 2, 2), np.float32), layout=label) for label in ("NCHW", "NHWC"))
    assert concat([nchw, nchw.data]).layout is split(nchw, sections=2, axis=1)[1].layout is phi.Layout.NCHW
    with pytest.raises(phi.InvalidArgumentError, match="xs must have one layout, got nchw and nhwc"):
        concat([nchw, nhwc])


def test_the_gradient_of_a_list_is_a_list():
    _, pullback = phi.vjp("concat", [[1.0], [2.0, 3.0]])
    (xs_grad,) = pullback([7.0, 8.0, 9.0])
    assert as_lists(xs_grad) == [[7], [8, 9]]


def test_a_part_that_was_not_used_has_a_gradient_of_zero():
    _, pullback = phi.vjp("split", [1.0, 2.0, 3.0], sections=[1, 2])
    assert flat(pullback([None, [8.0, 9.0]])[0]) == [0, 8, 9]


def test_an_unknown_extent_stays_unknown():
    known, unknown = phi.Meta((2, 3), "int8"), phi.Meta((None, 3), "int8")
    assert phi.infer("concat", [known, unknown]) == unknown
    assert phi.infer("split", unknown, sections=[2, -1]) == [known, unknown]


@pytest.mark.parametrize(
    ("value", "dtype", "stored"),
    [
        (0.1, "float64", 0.1),
        (0.1, "bfloat16", 0.10009765625),
        (-0.0, "float32", -0.0),
        (-INF, "float16", -INF),
        (-2.7, "int8", -2),
        (2**63 - 1, "int64", 2**63 - 1),
        (np.uint64(2**64 - 1), "uint64", 2**64 - 1),
        (2, "bool", True),
        (1 - 2j, "complex128", 1 - 2j),
        (3 + 0j, "float32", 3),
    ],
)
def test_full_stores_the_value_in_the_dtype(value, dtype, stored):
    out = full(shape=[3, 7], value=value, dtype=dtype, place="cpu")
    assert bits(out) == bits(phi.tensor(np.array([[stored] * 7] * 3, dtype)))


def test_full_makes_float32_on_the_host_unless_told_otherwise():
    out = full(shape=2, value=1)
    assert (str(out.meta), out.place, flat(out)) == ("float32[2]", "cpu", [1, 1])


@pytest.mark.parametrize("backend", ["cuda"], indirect=True)
def test_full_makes_its_result_on_the_place_that_is_asked_for():
    out = full(shape=[2], value=5, dtype="int16", place="cuda:0")
    assert (out.place, flat(out)) == ("gpu:0", [5, 5])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: concat([]), "xs must hold at least one tensor"),
        (lambda: concat(X), "xs must be a list of tensors"),
        (lambda: concat([X, X[:, :5]]), r"xs\[1\] must have shape \[any, 6\]"),
        (lambda: concat([X, X.astype(float)]), r"xs\[1\] is float64 but xs\[0\] is float32"),
        (lambda: concat([X, line(1, {0: 1})]), r"xs\[1\] must be dense"),
        (lambda: concat([1.0, 2.0]), r"xs\[0\] must have at least one axis"),
        (lambda: concat([X], axis=2), "axis 2 is out of range"),
        (lambda: split(X, sections=4, axis=1), "sections is 4, which does not divide the length of axis 1"),
        (lambda: split(X, sections=0), "sections must be at least 1"),
        (lambda: split(X, sections=[1, 2]), r"sections \[1, 2\] must add up to the length of axis 0"),
        (lambda: split(X, sections=[3, -1]), r"sections \[3, -1\] must add up to"),
        (lambda: split(X, sections=[-1, -1]), "at most one -1"),
        (lambda: full(shape=[2, -1], value=0), "shape must have no negative extent"),
        (lambda: full(shape=[1], value=256, dtype="uint8"), "value 256 does not fit in dtype uint8"),
        (lambda: full(shape=[1], value=-1, dtype="uint64"), "value -1 does not fit"),
        (lambda: full(shape=[1], value=NAN, dtype="int32"), "value nan does not fit"),
        (lambda: full(shape=[1], value=-1e9, dtype="float16"), "does not fit in dtype float16"),
        (lambda: full(shape=[1], value=1j), "value 1j does not fit"),
    ],
)
def test_an_error_names_the_argument_and_the_cause(call, message):
    with pytest.raises(phi.PhiError, match=message):
        call()
