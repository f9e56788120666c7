"""The second gradient of `add` and `add_`."""

from typing import Any

import phikernels as phi
from phikernels import Context, Tensor
from phikernels_reference.common import FLOATS


@phi.register_kernel("phi.add_grad_grad", backend="composite", dtypes=FLOATS)
def add_grad_grad(ctx: Context, x_grad_grad: Tensor, y_grad_grad: Tensor) -> Any:
    # As bare arrays, since `add` refuses operands whose axes are labelled differently.
    return phi.ops.add(x_grad_grad.data, y_grad_grad.data).data
