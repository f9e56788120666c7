"""Ops of the kind that a plugin brings, each with one small sample and a plain kernel on `reference`.

Like many real ones, most do not check their shapes.
"""

import numpy as np

import phikernels as phi


def normal(dtype, *shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def same(x):
    return x


def rms(x, weight):
    return x


def matmul(a, b):
    return phi.Meta((a.shape[0], b.shape[1]), a.dtype)


def row_sums(x):
    return phi.Meta(x.shape[:-1], x.dtype)


def argmax(x):
    return phi.Meta(x.shape[:-1], "int64")


def rotate(x):
    if x.shape[-1] % 2:
        raise phi.InvalidArgumentError("x must have an even width")
    return x


def lookup(table, ids):
    return phi.Meta((*ids.shape, table.shape[1]), table.dtype)


def add_rows(x, ids, *, count):
    return phi.Meta((count, x.shape[1]), x.dtype)


def spmv(values, pointers, columns, x):
    return phi.Meta((pointers.shape[0] - 1,), values.dtype)


def require_sorted(x, ids, *, count):
    if (np.diff(ids.data) < 0).any():
        raise phi.InvalidArgumentError("ids must be sorted")


def require_distinct(x, ids, *, count):
    if len(set(ids.data.tolist())) < len(ids.data):
        raise phi.InvalidArgumentError("ids must be distinct")


def softmax_of(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def normalized(x):
    centred = x - x.mean(-1, keepdims=True)
    return centred / np.sqrt((centred * centred).mean(-1, keepdims=True) + 1e-5)


def rms_of(x, weight):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * weight


def rotated(x):
    return np.stack([-x[..., 1::2], x[..., ::2]], -1).reshape(x.shape)


def added_rows(x, ids, *, count):
    out = np.zeros((count, x.shape[1]), x.dtype)
    np.add.at(out, ids, x)
    return out


def product(values, pointers, columns, x):
    rows = np.repeat(np.arange(len(pointers) - 1), np.diff(pointers))
    return added_rows((values * x[columns])[:, None], rows, count=len(pointers) - 1)[:, 0]


def matrix(dtype):
    return (normal(dtype, 3, 10),), {}


def rows_and(ids):
    return lambda dtype: ((normal(dtype, len(ids), 3), np.array(ids)), {"count": 7})


def csr(dtype):
    return (normal(dtype, 6), np.array([0, 2, 2, 6]), np.array([4, 0, 1, 3, 0, 2]), normal(dtype, 5)), {}


IDS = {"bounds": lambda x, ids, *, count: {"ids": range(count)}}
# Each op's definition, rules, sample, and its arithmetic on arrays.
OPS = {
    "rms": (rms, {}, lambda dtype: ((normal(dtype, 3, 10), normal(dtype, 10)), {}), rms_of),
    "norm": (same, {}, matrix, normalized),
    "softmax": (same, {}, matrix, softmax_of),
    "cumsum": (same, {}, matrix, lambda x: x.cumsum(-1)),
    "sums": (row_sums, {}, matrix, lambda x: x.sum(-1)),
    "peaks": (row_sums, {}, matrix, lambda x: x.max(-1)),
    "argmax": (argmax, {}, matrix, lambda x: x.argmax(-1)),
    "rotate": (rotate, {}, matrix, rotated),
    "matmul": (matmul, {}, lambda dtype: ((normal(dtype, 5, 5), normal(dtype, 5, 5).T.copy()), {}), np.matmul),
    "lookup": (
        lookup,
        {"bounds": lambda table, ids: {"ids": range(table.shape[0])}},
        lambda dtype: ((normal(dtype, 6, 3), np.array([4, 0, 4, 1])), {}),
        lambda table, ids: table[ids],
    ),
    "scatter": (add_rows, IDS, rows_and([0, 1, 1, 4, 5]), added_rows),
    "sorted": (add_rows, IDS | {"validate": require_sorted}, rows_and([0, 1, 1, 4, 5]), added_rows),
    "distinct": (add_rows, IDS | {"validate": require_distinct}, rows_and([3, 0, 6, 4]), added_rows),
    "unbounded": (
        add_rows,
        {"bounds": lambda x, ids, *, count: {"ids": range(-(2**63), 2**63)}},
        rows_and([0, 1, 1, 4, 5]),
        added_rows,
    ),
    "spmv": (spmv, {}, csr, product),
}


def in_precision(precision, arithmetic):
    """Make a kernel that casts its floats to `precision`, or leaves them as they are, and rounds its result."""

    def kernel(ctx, *tensors, **attrs):
        arrays = [x.data.astype(precision) if precision and x.dtype.kind != "i" else x.data for x in tensors]
        return np.array(arithmetic(*arrays, **attrs)).astype(ctx.outputs[0].dtype)

    return kernel


def define(name, dtype, precision=np.float64):
    body, rules, sample, arithmetic = OPS[name]
    phi.define_op(f"m.{name}", samples=lambda dtype: [sample(dtype)], **rules)(body)
    phi.register_kernel(f"m.{name}", backend="reference", dtypes=[dtype])(in_precision(precision, arithmetic))
