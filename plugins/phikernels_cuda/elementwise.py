"""Ops on the stored values, whatever the layout."""

from phikernels import Context, Layout, Tensor
from phikernels_cuda.primitives.common import FLOATS, F, kernel
from phikernels_cuda.runtime import Array, copy
from phikernels_cuda.runtime.programs import Program, divide_up

PROGRAM = Program("elementwise", FLOATS)


def _for_every_layout(function: F) -> F:
    for layout in (Layout.ANY, Layout.SPARSE_COO, Layout.RAGGED):
        kernel(function.__name__, layout)(function)
    return function


def _write(out: Array, name: str, *inputs: Array) -> Array:
    PROGRAM(out.dtype)(name, divide_up(out.size * out.dtype.itemsize, 16), *inputs, out.size, out)
    return out


def _map(ctx: Context, name: str, *inputs: Array) -> Array:
    return _write(ctx.empty(inputs[0].shape, inputs[0].dtype), name, *inputs)


@_for_every_layout
def relu(ctx: Context, x: Tensor) -> Array:
    return _map(ctx, "relu", x.data)


@_for_every_layout
def relu_grad(ctx: Context, out: Tensor, out_grad: Tensor) -> Array:
    return _map(ctx, "relu_grad", out.data, out_grad.data)


@_for_every_layout
def add(ctx: Context, x: Tensor, y: Tensor) -> Array:
    return _map(ctx, "add", x.data, y.data)


@_for_every_layout
def add_(ctx: Context, x: Tensor, y: Tensor) -> Tensor:
    _write(x.data, "add", x.data, y.data)
    return x


@_for_every_layout
def add_grad(ctx: Context, x: Tensor, out_grad: Tensor) -> tuple[Array, ...]:
    return tuple(copy(out_grad.data) for _ in range(2))
