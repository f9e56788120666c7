"""One small op of every kind, each with right kernels. A test replaces one of them to plant a fault."""

import numpy as np

import phikernels as phi


def normal(dtype, *shape, seed=0):
    parts = np.random.default_rng(seed).standard_normal((*shape, 2))
    return (parts @ [1, 1j if np.dtype(dtype).kind == "c" else 0]).astype(dtype)


def one_matrix(dtype):
    yield (normal(dtype, 6, 16),), {}


def like_input(x):
    return x


def stack(xs: list[phi.Meta]) -> phi.Meta:
    return phi.Meta((len(xs), *xs[0].shape), xs[0].dtype)


def stack_grad(xs: list[phi.Meta], out_grad) -> list[phi.Meta]:
    return xs


def unstack(x) -> list[phi.Meta]:
    return [phi.Meta(x.shape[1:], x.dtype)] * x.shape[0]


def unstack_grad(outs_grad: list[phi.Meta]) -> phi.Meta:
    return stack(outs_grad)


def momentum_(param, velocity, grad, *, rate: phi.Scalar):
    return param


def fill(*, shape: phi.IntArray, value: phi.Scalar, dtype: phi.DataType, place: phi.Place = "cpu"):
    return phi.Meta(shape, dtype)


def sincos(x):
    return x, x


def sincos_grad(x, sin_grad, cos_grad: phi.Meta | None):
    return x


def sincos_double_grad(x, sin_grad, cos_grad: phi.Meta | None, x_grad_grad):
    return x, x, cos_grad


def fft_grad(out_grad):
    return out_grad


def flatten(x):
    return phi.Meta((int(np.prod(x.shape)),), x.dtype)


def row_sums(a):
    return phi.Meta(a.shape[:1], a.dtype)


def stack_samples(dtype):
    yield ([normal(dtype, 4, 5, seed=seed) for seed in range(3)],), {}


def momentum_samples(dtype):
    yield [normal(dtype, 4, 5, seed=seed) for seed in range(3)], {"rate": np.float32(0.5)}


def fill_samples(dtype):
    yield (), {"shape": np.array([3, 4]), "value": 1j if dtype.kind == "c" else np.int8(1), "dtype": dtype.type}


def matrix_samples(dtype):
    yield (phi.sparse_csr([0, 2, 2, 3], [2, 0, 1], normal(dtype, 3), (3, 4)),), {}


def update(ctx, param, velocity, grad, *, rate):
    velocity.data[...] += grad.data
    param.data[...] -= rate * velocity.data
    return param


def sincos_backward(ctx, x, sin_grad, cos_grad):
    return sin_grad.data * np.cos(x.data) - (0 if cos_grad is None else cos_grad.data * np.sin(x.data))


def sincos_second(ctx, x, sin_grad, cos_grad, x_grad_grad):
    sin, cos, outer = np.sin(x.data), np.cos(x.data), x_grad_grad.data
    x_grad = -outer * (sin_grad.data * sin + (0 if cos_grad is None else cos_grad.data * cos))
    return x_grad, outer * cos, None if cos_grad is None else -outer * sin


def softmax(ctx, x):
    weights = np.exp(x.data.astype(np.float32))
    return (weights / weights.sum(axis=-1, keepdims=True)).astype(x.dtype)


# Each op's function, rules and kernel.
OPS = {
    "stack": (stack, {"samples": stack_samples, "grad": "k.stack_grad"}, lambda ctx, xs: np.stack(xs)),
    "stack_grad": (
        stack_grad,
        {"outputs": ["xs_grad"], "shape_only": ["xs"]},
        lambda ctx, xs, out_grad: [row.copy() for row in out_grad.data],
    ),
    "unstack": (
        unstack,
        {"outputs": ["outs"], "samples": one_matrix, "grad": "k.unstack_grad"},
        lambda ctx, x: [row.copy() for row in x.data],
    ),
    "unstack_grad": (unstack_grad, {"outputs": ["x_grad"]}, lambda ctx, outs_grad: np.stack(outs_grad)),
    "momentum_": (
        momentum_,
        {"outputs": ["param"], "mutates": ["param", "velocity"], "samples": momentum_samples},
        update,
    ),
    "fill": (fill, {"samples": fill_samples}, lambda ctx, *, shape, value, dtype: np.full(shape, value).astype(dtype)),
    "sincos": (
        sincos,
        {"outputs": ["sin", "cos"], "samples": one_matrix, "grad": "k.sincos_grad"},
        lambda ctx, x: (np.sin(x.data), np.cos(x.data)),
    ),
    "sincos_grad": (sincos_grad, {"outputs": ["x_grad"], "grad": "k.sincos_double_grad"}, sincos_backward),
    "sincos_double_grad": (
        sincos_double_grad,
        {"outputs": ["x_grad", "sin_grad_grad", "cos_grad_grad"]},
        sincos_second,
    ),
    "fft": (like_input, {"samples": one_matrix, "grad": "k.fft_grad"}, lambda ctx, x: np.fft.fft(x.data)),
    "fft_grad": (fft_grad, {"outputs": ["x_grad"]}, lambda ctx, out_grad: np.fft.ifft(out_grad.data, norm="forward")),
    "flatten": (flatten, {"samples": one_matrix, "views": {"out": "x"}}, lambda ctx, x: x.data.reshape(-1)),
    "noise": (
        like_input,
        {"samples": one_matrix, "random": True},
        lambda ctx, x: np.random.default_rng().random(x.shape).astype(x.dtype),
    ),
    "row_sums": (row_sums, {"samples": matrix_samples}, lambda ctx, a: a.to_dense().data.sum(axis=1)),
    "softmax": (like_input, {"samples": lambda dtype: [((normal(dtype, 3, 2000),), {})]}, softmax),
}
DTYPES = {
    "fft": ["complex64", "complex128"],
    "fft_grad": ["complex64", "complex128"],
    "fill": ["float32", "bool", "complex64", "float8_e4m3fn", "int4", "uint16"],
    "softmax": ["float32", "bfloat16", "float8_e5m2"],
}


def register(name, backend, kernel=None, dtypes=None, **more):
    layout = "sparse_csr" if name == "row_sums" else "any"
    dtypes = dtypes or DTYPES.get(name, ["float32"])
    phi.register_kernel(f"k.{name}", backend=backend, layout=layout, dtypes=dtypes, **more)(kernel or OPS[name][2])


def define_all():
    for name, (body, rules, _) in OPS.items():
        phi.define_op(f"k.{name}", **rules)(body)
        register(name, "reference")
