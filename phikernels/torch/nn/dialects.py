"""The rules in which the stand-in for spconv differs from these layers."""

from collections.abc import Callable
from typing import Any, NamedTuple

from phikernels.torch.nn.windows import Step


class Dialect(NamedTuple):
    """Every class of layer or tensor has one of these as `_dialect`."""

    # Whether to accept repeated sites, a submanifold layer's stride, and any number of axes for a kernel of size 1.
    is_lenient: bool = False
    # Whether dilation enlarges the grid after a transposed convolution, as it does in torch.
    dilates_grid: bool = True
    # The order of a weight's axes: K is the output channels, RS the kernel and C the input channels.
    layout: str = "KRSC"
    # The `algo` of a layer that is given none.
    algo: Any = None
    # Makes an entry of `indice_dict` from a Step and the layer's `algo`. By default the entry is the Step.
    entry: Callable[[Step, Any], Any] | None = None
