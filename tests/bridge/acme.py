"""A third party's ops of every kind, with NumPy kernels."""

import numpy as np

import phikernels as phi

FLOATS = ["float32", "float64"]


def op(name, dtypes=FLOATS, **rules):
    """Define `acme.<name>`. The decorated function gives the op's schema, and `.kernel` registers its kernel."""

    def define(body):
        phi.define_op(f"acme.{name}", **rules)(body)
        body.kernel = phi.register_kernel(f"acme.{name}", backend="reference", dtypes=dtypes)
        return body

    return define


def define_sincos():
    """Two differentiable outputs, and two orders of gradient."""

    @op("sincos", outputs=("sin", "cos"), grad="acme.sincos_grad")
    def sincos(x: phi.Meta):
        return x, x

    @op("sincos_grad", outputs=("x_grad",), grad="acme.sincos_double_grad")
    def first(x: phi.Meta, sin_grad: phi.Meta, cos_grad: phi.Meta):
        return x

    @op("sincos_double_grad", outputs=("x_grad", "sin_grad_grad", "cos_grad_grad"))
    def second(x: phi.Meta, sin_grad: phi.Meta, cos_grad: phi.Meta, x_grad_grad: phi.Meta):
        return x, x, x

    sincos.kernel(lambda ctx, x: (np.sin(x), np.cos(x)))
    first.kernel(lambda ctx, x, sin_grad, cos_grad: np.cos(x) * sin_grad.data - np.sin(x) * cos_grad.data)

    @second.kernel
    def second_kernel(ctx, x, sin_grad, cos_grad, x_grad_grad):
        sin, cos = np.sin(x) * x_grad_grad.data, np.cos(x) * x_grad_grad.data
        return -sin * sin_grad.data - cos * cos_grad.data, cos, -sin


def define_product():
    """Two inputs, and a second order that takes the input `out_grad`."""

    @op("product", grad="acme.product_grad")
    def product(x: phi.Meta, y: phi.Meta):
        return x

    @op("product_grad", outputs=("x_grad", "y_grad"), grad="acme.product_double_grad")
    def first(x: phi.Meta, y: phi.Meta, out_grad: phi.Meta):
        return x, y

    @op("product_double_grad", outputs=("x_grad", "y_grad", "out_grad_grad"))
    def second(x: phi.Meta, y: phi.Meta, out_grad: phi.Meta, x_grad_grad: phi.Meta, y_grad_grad: phi.Meta):
        return x, y, x

    product.kernel(lambda ctx, x, y: x.data * y.data)
    first.kernel(lambda ctx, x, y, out_grad: (out_grad.data * y.data, out_grad.data * x.data))

    @second.kernel
    def second_kernel(ctx, x, y, out_grad, x_grad_grad, y_grad_grad):
        from_x, from_y = x_grad_grad.data, y_grad_grad.data
        return from_y * out_grad.data, from_x * out_grad.data, from_x * y.data + from_y * x.data


def define_lists():
    @op("stack", grad="acme.stack_grad")
    def stack(xs: list[phi.Meta], *, axis: int = 0) -> phi.Meta:
        return phi.Meta((*xs[0].shape[:axis], len(xs), *xs[0].shape[axis:]), xs[0].dtype)

    @op("stack_grad", outputs=("xs_grad",), shape_only=("xs",))
    def stack_grad(xs: list[phi.Meta], out_grad: phi.Meta, *, axis: int) -> list[phi.Meta]:
        return xs

    @op("unstack", outputs=("outs",), grad="acme.unstack_grad", views={"outs": "x"})
    def unstack(x: phi.Meta) -> list[phi.Meta]:
        return [phi.Meta(x.shape[1:], x.dtype)] * int(x.shape[0])

    @op("unstack_grad", outputs=("x_grad",))
    def unstack_grad(outs_grad: list[phi.Meta]) -> phi.Meta:
        return stack(outs_grad)

    stack.kernel(lambda ctx, xs, *, axis: np.stack(xs, axis))
    stack_grad.kernel(lambda ctx, xs, out_grad, *, axis: list(np.moveaxis(out_grad.data, axis, 0).copy()))
    unstack.kernel(lambda ctx, x: list(x.data))
    unstack_grad.kernel(lambda ctx, outs_grad: np.stack(outs_grad))


def define_in_place():
    @op("sgd_", outputs=("param",), mutates=("param", "steps"))
    def sgd_(param: phi.Meta, grad: phi.Meta, steps: phi.Meta | None = None, *, rate: phi.Scalar) -> phi.Meta:
        return param

    @sgd_.kernel
    def sgd_kernel(ctx, param, grad, steps, *, rate):
        param.data[...] -= rate * grad.data
        if steps is not None:
            steps.data[...] += 1
        return param

    @op("square_", outputs=("x",), mutates=("x",), grad="acme.square_grad")
    def square_(x: phi.Meta) -> phi.Meta:
        return x

    @op("square_grad", outputs=("x_grad",))
    def square_grad(x: phi.Meta, out_grad: phi.Meta) -> phi.Meta:
        return x

    @op("halve_each_", outputs=("xs",), mutates=("xs",))
    def halve_each_(xs: list[phi.Meta]) -> list[phi.Meta]:
        return xs

    square_.kernel(lambda ctx, x: np.square(x.data, out=x.data))
    square_grad.kernel(lambda ctx, x, out_grad: 2 * x.data * out_grad.data)
    halve_each_.kernel(lambda ctx, xs: [np.multiply(x.data, 0.5, out=x.data) for x in xs])


def define_sources():
    @op("fill", dtypes=[*FLOATS, "int32", "bfloat16"])
    def fill(*, shape: phi.IntArray, value: phi.Scalar = 1, dtype: phi.DataType = "float32", place: phi.Place = "cpu"):
        return phi.Meta(shape, dtype)

    @op("noise", random=True)
    def noise(*, size: int):
        return phi.Meta((size,), "float32")

    generator = np.random.default_rng(0)
    fill.kernel(lambda ctx, *, shape, value, dtype: np.full(shape, value, dtype))
    noise.kernel(lambda ctx, *, size: generator.random(size, np.float32))


def define_all():
    for define in (define_sincos, define_product, define_lists, define_in_place, define_sources):
        define()
