"""The product of a sparse matrix and a dense one."""

import math
from typing import Any

from phikernels.core import attributes
from phikernels.core.layouts import SPARSE, Layout
from phikernels.core.metas import Meta
from phikernels.errors import InvalidArgumentError
from phikernels.opdefs.checks import require_values
from phikernels.registration import define_op
from phikernels.tensors.base import Tensor
from phikernels.tensors.construction import sparse_coo


def _product(x: Meta, y: Meta) -> Meta:
    if x.layout not in SPARSE or (x.ndim, x.sparse_dims) != (2, 2):
        advice = "; multiply the matrices of a batch one at a time" if x.layout in SPARSE and x.sparse_dims > 2 else ""
        raise InvalidArgumentError(f"x must be a COO or CSR matrix with one number in each entry, got {x}{advice}")
    require_values("y", y, (x.shape[1],) if y.ndim == 1 else (x.shape[1], None), x)
    return Meta((x.shape[0], *y.shape[1:]), x.dtype)


def _check_sites(x: Tensor, *others: Tensor | None, **attrs: Any) -> None:
    """Kernels index memory with the sites, which may have been built with check=False. Their check is cached."""
    if x.layout is Layout.SPARSE_COO:
        sparse_coo(x.indices, x.values, x.shape)


def _flops(x: Tensor, y: Tensor) -> int:
    return 2 * math.prod((*x.data.shape, *y.shape[1:]))


def _grad_flops(x: Tensor, y: Tensor, out_grad: Tensor, *, with_x_grad: bool = True) -> dict[str, int]:
    return {"x_grad": with_x_grad * _flops(x, y), "y_grad": _flops(x, y)}


@define_op(
    "sparse_matmul",
    grad="sparse_matmul_grad",
    per_entry={},
    validate=_check_sites,
    flops=_flops,
    samples="phikernels.testing.samples.matmul:sparse_matmul",
    workloads="phikernels.testing.samples.matmul:sparse_matmul_workloads",
    known_as=("matmul", "matmul_csr_dense", "matmul_coo_dense"),
)
def sparse_matmul(x: Meta, y: Meta) -> Meta:
    """Multiply `x`, a COO or CSR matrix of `[M, K]`, by `y`, a dense matrix of `[K, N]` or a vector of `[K]`.

    The result is dense. Only stored entries take part, so a NaN in `y` reaches only the rows that have an entry for it.
    The entries are checked and sorted once for each Tensor `x`, and `x.with_values` shares that work. So convert a
    SciPy matrix that you use again with `phikernels.tensor`.
    """
    return _product(x, y)


def _normalize_grad(*metas: Meta, with_x_grad: Any) -> dict[str, Any]:
    return {"with_x_grad": attributes.flag("with_x_grad", with_x_grad)}


@define_op(
    "sparse_matmul_grad",
    outputs=("x_grad", "y_grad"),
    grad="sparse_matmul_grad_grad",
    normalize=_normalize_grad,
    validate=_check_sites,
    flops=_grad_flops,
    shape_only={"y": ("x_grad",)},
)
def sparse_matmul_grad(x: Meta, y: Meta, out_grad: Meta, *, with_x_grad: bool = True) -> tuple[Meta | None, Meta]:
    """Return `out_grad @ y.T` at the entries of `x`, in their order, and `x.T @ out_grad`.

    The first is None if `with_x_grad` is False.
    """
    require_values("out_grad", out_grad, _product(x, y).shape, x)
    return x.values if with_x_grad else None, y


@define_op("sparse_matmul_grad_grad", outputs=("x_grad", "y_grad", "out_grad_grad"))
def sparse_matmul_grad_grad(
    x: Meta, y: Meta, out_grad: Meta, x_grad_grad: Meta | None, y_grad_grad: Meta | None
) -> tuple[Meta, Meta, Meta]:
    """Return the gradients of the three inputs of `sparse_matmul_grad`. A gradient of None counts as zeros."""
    require_values("out_grad", out_grad, _product(x, y).shape, x)
    if y_grad_grad is not None:
        require_values("y_grad_grad", y_grad_grad, y.shape, x)
    if x_grad_grad is not None:
        require_values("x_grad_grad", x_grad_grad, x.values.shape, x)
    return x.values, y, out_grad
