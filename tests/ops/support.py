"""Small builders, and the assertions that the tests of every family share."""

import numpy as np

import phikernels as phi
from phikernels.core import lists
from phikernels.dispatcher.calls import as_tuple
from phikernels.tensors.comparison import difference

HALVES = ("float16", "bfloat16")
FLOATS = ("float32", "float64", *HALVES)
NAN, INF = float("nan"), float("inf")

K3 = np.array([1, 10, 100], np.float32).reshape(1, 1, 3, 1, 1)


def column(values, dtype="float32"):
    return np.array(values, dtype).reshape(-1, 1)


def voxels(grid, values_by_site, dtype="float32", index="int32"):
    """One batch and one channel, from `{(z, y, x): value}`, in that order."""
    sites = np.array([(0, *site) for site in values_by_site], index).reshape(-1, 4).T
    return phi.sparse_coo(sites, column(list(values_by_site.values()), dtype), (1, *grid, 1))


def line(width, values_by_position, dtype="float32"):
    """A grid of 1x1xW, from `{w: value}`."""
    return voxels((1, 1, width), {(0, 0, w): value for w, value in values_by_position.items()}, dtype)


def along_w(value, elsewhere):
    return (elsewhere, elsewhere, value)


def flat(tensor):
    """The stored values, as one list."""
    return tensor.values.numpy().ravel().tolist()


def positions(tensor):
    return tensor.indices.numpy()[3].tolist()


def assert_values(tensor, expected):
    """Exactly, with NaN equal to NaN."""
    np.testing.assert_array_equal(flat(tensor), expected)


def assert_close(tensor, expected):
    np.testing.assert_allclose(tensor.values.numpy(), expected, rtol=1e-10, atol=1e-10, strict=True)


def flattened(outputs):
    """One entry for each output, or for each member of an output that is a list."""
    return [member for each in as_tuple(outputs) for member in (each if isinstance(each, list) else [each])]


def tensors_in(outputs):
    return lists.members(flattened(outputs))


def assert_agree(actual, expected):
    """Two results of one op, within the tolerance of their dtype."""
    for number, pair in enumerate(zip(flattened(actual), flattened(expected), strict=True)):
        problem = difference(f"output {number}", *pair)
        assert problem is None, problem


def bits(outputs):
    """Everything about some tensors, in a form that compares bit for bit."""
    return [
        None if each is None else (str(each.meta), each.values.numpy().tobytes(), bits(each._structure))
        for each in flattened(outputs)
    ]


def on_reference():
    return phi.options(backends=["reference"])
