"""What the convolution ops share: the checks on their weights, and the count of their arithmetic."""

from collections.abc import Callable
from typing import Any

from phikernels.core.layouts import STRUCTURED
from phikernels.core.metas import Meta
from phikernels.errors import InvalidArgumentError
from phikernels.opdefs.checks import require_dense, require_same_dtype, require_values
from phikernels.tensors.base import Tensor

# A layer whose weights are not trained need not keep its input for the backward pass.
READERS = {"x": ["kernel_grad"]}
SECOND_GRADIENTS = ("x_grad", "kernel_grad", "out_grad_grad")


def require_kernel(kernel: Meta) -> None:
    if kernel.layout in STRUCTURED or kernel.ndim != 5 or 0 in kernel.shape[:3]:
        require_dense("kernel", kernel)
        raise InvalidArgumentError(f"kernel must be [kd, kh, kw, C / groups, OC] with at least one tap, got {kernel}")


def out_channels(x: Meta, kernel: Meta, groups: int) -> int:
    require_same_dtype("kernel", kernel, "x", x)
    channels, (per_group, outputs) = x.shape[-1], kernel.shape[3:]
    if per_group * groups != channels:
        raise InvalidArgumentError(
            f"x has {channels} channels, but kernel {kernel.shape} with groups={groups} takes {per_group * groups}"
        )
    if outputs % groups or groups > max(channels, 1):
        raise InvalidArgumentError(f"groups={groups} does not divide the channels of kernel {kernel.shape}")
    return int(outputs)


def second_gradients(
    x: Meta, kernel: Meta, out_grad: Meta, x_grad_grad: Meta, kernel_grad_grad: Meta
) -> tuple[Meta, Meta, Meta]:
    """Return the outputs of the gradient op of a convolution's gradient op."""
    require_values("x_grad_grad", x_grad_grad, x.values.shape, x)
    require_values("kernel_grad_grad", kernel_grad_grad, kernel.shape, x)
    return x.values, kernel, out_grad


def flops(products: int, kernel: Tensor, pairs: int) -> int:
    """Count a multiplication and an addition for each weight of each pair's tap, in each of `products` products."""
    return products * 2 * pairs * kernel.shape[3] * kernel.shape[4]


def gradient_flops(count: Callable[..., int], *tensors: Any, **attrs: Any) -> dict[str, int]:
    """Count the arithmetic of each gradient, which is one product. `count` is the op's rule for several products."""
    return dict.fromkeys(("x_grad", "kernel_grad"), count(1, *tensors, **attrs))
