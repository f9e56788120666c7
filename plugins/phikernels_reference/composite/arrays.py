"""The gradients of `concat` and `split`, each of which is the other op.

They return bare arrays, which take the layout that the op infers whatever label the incoming gradient had.
"""

from typing import Any

import phikernels as phi
from phikernels import Context, Tensor
from phikernels_reference.common import FLOATS

Sections = int | tuple[int, ...]


def _joined(parts: list[Tensor], axis: int) -> Any:
    return phi.dispatch("phi.concat", parts, axis=axis).data


def _parts(whole: Tensor, sections: Sections, axis: int) -> list[Any]:
    return [part.data for part in phi.dispatch("phi.split", whole, sections=sections, axis=axis)]


@phi.register_kernel("phi.concat_grad", backend="composite", dtypes=FLOATS)
def concat_grad(ctx: Context, xs: list[Tensor], out_grad: Tensor, *, axis: int) -> list[Any]:
    return _parts(out_grad, tuple(x.shape[axis] for x in xs), axis)


@phi.register_kernel("phi.concat_grad_grad", backend="composite", dtypes=FLOATS)
def concat_grad_grad(ctx: Context, xs: list[Tensor], xs_grad_grad: list[Tensor], *, axis: int) -> Any:
    return _joined(xs_grad_grad, axis)


@phi.register_kernel("phi.split_grad", backend="composite", dtypes=FLOATS)
def split_grad(ctx: Context, x: Tensor, outs_grad: list[Tensor], *, sections: Sections, axis: int) -> Any:
    return _joined(outs_grad, axis)


@phi.register_kernel("phi.split_grad_grad", backend="composite", dtypes=FLOATS)
def split_grad_grad(ctx: Context, x: Tensor, x_grad_grad: Tensor, *, sections: Sections, axis: int) -> list[Any]:
    return _parts(x_grad_grad, sections, axis)
