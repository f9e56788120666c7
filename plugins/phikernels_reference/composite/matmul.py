"""The second gradient of `sparse_matmul`. The first is linear in each input, so this one takes the same products."""

import phikernels as phi
from phikernels import Context, Layout, Tensor
from phikernels_reference.common import FLOATS


# The dispatcher converts a CSR matrix to COO, which keeps the order of its entries.
@phi.register_kernel("phi.sparse_matmul_grad_grad", backend="composite", layout=Layout.SPARSE_COO, dtypes=FLOATS)
def sparse_matmul_grad_grad(
    ctx: Context, x: Tensor, y: Tensor, out_grad: Tensor, x_grad_grad: Tensor | None, y_grad_grad: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    direction = x.with_values(ctx.zeros(x.data.shape, x.dtype) if x_grad_grad is None else x_grad_grad)
    y_grad_grad = phi.tensor(ctx.zeros(y.shape, y.dtype)) if y_grad_grad is None else y_grad_grad
    x_grad, y_grad = phi.dispatch("phi.sparse_matmul_grad", direction, y_grad_grad, out_grad)
    through_x = phi.dispatch("phi.sparse_matmul", direction, y)
    return x_grad, y_grad, phi.ops.add(through_x, phi.dispatch("phi.sparse_matmul", x, y_grad_grad))
