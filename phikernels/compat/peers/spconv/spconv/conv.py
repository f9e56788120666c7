"""The convolutions of spconv 1, whose weights are `[*kernel_size, C, OC]`."""

import functools
import math
import warnings
from typing import Any

import torch

from phikernels.compat.absent import missing_names
from phikernels.torch import nn
from phikernels.torch.nn.sites import Placed
from phikernels.torch.nn.windows import Windows, step_of

from .pytorch import conv
from .pytorch.dialect import SPCONV, counterpart


class SparseConvolution(conv.SparseConvolution):
    """Computes what spconv 1 computed where that differs, since its checkpoints were trained so."""

    _dialect = SPCONV._replace(layout="RSCK")

    def __init__(self, *args: Any, use_hash: bool = False, fused_bn: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.use_hash, self.fused_bn = use_hash, fused_bn
        # A kernel of size 1 keeps the sites and the grid, whatever its stride.
        if max(self.kernel_size) == 1 and self.groups == 1:
            self.conv1x1, self.transposed = True, False
        if self.subm and any(size > 1 and gap > 1 for size, gap in zip(self.kernel_size, self.dilation, strict=True)):
            warnings.warn(
                "a dilated submanifold layer has centred windows, as in spconv 2. Those of spconv 1 were off centre, "
                "in a way that changed between its versions, so weights that it trained give other results here.",
                stacklevel=1,
            )

    _construct = __init__

    def _convolve(
        self, input: nn.SparseConvTensor, placed: Placed, kernel: torch.Tensor, windows: Windows, **fused: Any
    ) -> nn.SparseConvTensor:
        earlier = step_of(input.indice_dict.get(self.indice_key))
        if earlier is not None and earlier.windows.subm and self.subm and earlier.windows != windows:
            shape, taps = earlier.windows.kernel_size, kernel.flatten(0, -3)
            if len(taps) >= math.prod(shape):
                warnings.warn(
                    f"submanifold layers of two kernel shapes share an indice_key. As in spconv 1, the one with "
                    f"kernel_size {self.kernel_size} reads the windows of the first, {list(shape)}. To train a new "
                    "model, give each shape its own key.",
                    stacklevel=1,
                )
                kernel, windows = taps[: math.prod(shape)].unflatten(0, shape), earlier.windows
        out = super()._convolve(input, placed, kernel, windows, **fused)
        # All the tensors of a network share one dictionary, so another branch from the input finds the key too.
        input.indice_dict.update(out.indice_dict)
        out.indice_dict = input.indice_dict
        return out


def _layer(layer: Any) -> Any:
    # Programs read the signature, to change its defaults.
    @functools.wraps(layer.__init__)
    def construct(self: SparseConvolution, *args: Any, use_hash: bool = False, **kwargs: Any) -> None:
        layer.__init__(self, *args, **kwargs)
        self.use_hash = use_hash

    made = counterpart(layer, SparseConvolution)
    made.__init__ = construct
    return made


SparseConv2d = _layer(nn.SparseConv2d)
SparseConv3d = _layer(nn.SparseConv3d)
SparseConv4d = _layer(nn.SparseConv4d)
SparseConvTranspose2d = _layer(nn.SparseConvTranspose2d)
SparseConvTranspose3d = _layer(nn.SparseConvTranspose3d)
SparseInverseConv2d = _layer(nn.SparseInverseConv2d)
SparseInverseConv3d = _layer(nn.SparseInverseConv3d)
SubMConv2d = _layer(nn.SubMConv2d)
SubMConv3d = _layer(nn.SubMConv3d)
SubMConv4d = _layer(nn.SubMConv4d)

__getattr__ = missing_names(__name__)
