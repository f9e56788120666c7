"""The convolution layers."""

import math
from typing import Any

import torch
from cumm.tensorview import Activation

from phikernels.compat.absent import missing_names, refusing
from phikernels.core import attributes
from phikernels.torch import nn
from phikernels.torch.nn import checkpoints
from phikernels.torch.nn.windowed import VOXEL_COUNT

from .. import constants
from ..__version__ import SPCONV_VERSION_NUMBERS as SPCONV_VERSION_NUMBERS
from ..constants import ALL_WEIGHT_IS_KRSC as ALL_WEIGHT_IS_KRSC
from ..constants import SAVED_WEIGHT_LAYOUT as SAVED_WEIGHT_LAYOUT
from ..core import ConvAlgo as ConvAlgo
from ..cppconstants import CPU_ONLY_BUILD as CPU_ONLY_BUILD
from ..left_out import QUANTISATION
from . import functional, ops
from .core import ImplicitGemmIndiceData as ImplicitGemmIndiceData
from .core import IndiceData as IndiceData
from .core import SparseConvTensor as SparseConvTensor
from .core import expand_nd as expand_nd
from .dialect import SPCONV, counterpart
from .modules import SparseModule as SparseModule

Fsp = functional
FILTER_HWIO = False
_MAX_NUM_VOXELS_DURING_TRAINING = VOXEL_COUNT


class SparseConvolution(nn.SparseConvolution):
    """Adds the arguments and the methods that subclasses of spconv's layers use."""

    _dialect = SPCONV

    def __init__(
        self,
        ndim: int,
        in_channels: int,
        out_channels: int,
        kernel_size: Any = 3,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        bias: bool = True,
        subm: bool = False,
        output_padding: Any = 0,
        transposed: bool = False,
        inverse: bool = False,
        indice_key: str | None = None,
        algo: Any = None,
        fp32_accum: bool | None = None,
        record_voxel_count: bool = False,
        act_type: Activation = Activation.None_,
        act_alpha: float = 0,
        act_beta: float = 0,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        leading = ndim, in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias, subm
        others = output_padding, transposed, inverse, indice_key, algo, fp32_accum, record_voxel_count
        super().__init__(*leading, *others, name=name, device=device, dtype=dtype)
        self.act_type, self.act_alpha, self.act_beta = act_type, act_alpha, act_beta
        self.weight_shape, self.scale, self.zero_point = list(self.weight.shape), 1.0, 0
        # As a hook, this also runs under a program's own loader.
        self.register_load_state_dict_pre_hook(type(self)._load_weight_different_layout)  # type: ignore[no-untyped-call]

    _construct = __init__

    def is_inverseable(self) -> bool:
        return self.indice_key is not None and not self.subm

    def _only_convolves(self) -> bool:
        kind, own = type(self), (SparseConvolution.forward, SparseConvolution._conv_forward)
        return (kind.forward, kind._conv_forward) == own and self.act_type is Activation.None_

    def _conv_forward(
        self,
        training: bool,
        input: nn.SparseConvTensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        add_input: nn.SparseConvTensor | None = None,
        channel_scale: torch.Tensor | None = None,
        output_scale: float | None = None,
        name: str | None = None,
        sparse_unique_name: str = "",
        act_type: Activation = Activation.None_,
        act_alpha: float = 0,
        act_beta: float = 0,
    ) -> nn.SparseConvTensor:
        if channel_scale is not None or output_scale is not None:
            refusing("spconv.pytorch.conv's channel_scale and output_scale", QUANTISATION)()
        out = self._apply_kernel(input, self._kernel_for(input, weight, bias), bias)
        if add_input is not None:
            out = out + add_input
        if act_type is not Activation.None_:
            out = out.replace_feature(ops._apply_act(out.features, act_type, act_alpha, act_beta))
        return out

    def forward(self, input: nn.SparseConvTensor, add_input: nn.SparseConvTensor | None = None) -> nn.SparseConvTensor:
        labels: dict[str, Any] = {"name": self.name, "sparse_unique_name": self._sparse_unique_name}
        activation: dict[str, Any] = {"act_type": self.act_type, "act_alpha": self.act_alpha, "act_beta": self.act_beta}
        return self._conv_forward(self.training, input, self.weight, self.bias, add_input, **labels, **activation)

    def _load_weight_different_layout(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        self._default_voxel_count(state_dict, prefix)
        if constants.SAVED_WEIGHT_LAYOUT and (key := prefix + "weight") in state_dict:
            layout = attributes.choice("SPCONV_SAVED_WEIGHT_LAYOUT", constants.SAVED_WEIGHT_LAYOUT, checkpoints.LAYOUTS)
            state_dict[key] = checkpoints.converted(self, key, state_dict[key], layout)

    def _calculate_fan_in_and_fan_out(self) -> tuple[int, int]:
        taps = math.prod(self.kernel_size)
        return taps * self.in_channels // self.groups, taps * self.out_channels

    def _calculate_correct_fan(self, mode: str) -> int:
        modes = "fan_in", "fan_out"
        return self._calculate_fan_in_and_fan_out()[modes.index(attributes.choice("mode", mode, modes))]

    def _custom_kaiming_uniform_(
        self, tensor: torch.Tensor, a: float = 0, mode: str = "fan_in", nonlinearity: Any = "leaky_relu"
    ) -> torch.Tensor:
        bound = torch.nn.init.calculate_gain(nonlinearity, a) * math.sqrt(3 / self._calculate_correct_fan(mode))
        return torch.nn.init.uniform_(tensor, -bound, bound)


SparseConvolutionBase = SparseConvolution
SparseConv1d = counterpart(nn.SparseConv1d, SparseConvolution)
SparseConv2d = counterpart(nn.SparseConv2d, SparseConvolution)
SparseConv3d = counterpart(nn.SparseConv3d, SparseConvolution)
SparseConv4d = counterpart(nn.SparseConv4d, SparseConvolution)
SparseConvTranspose1d = counterpart(nn.SparseConvTranspose1d, SparseConvolution)
SparseConvTranspose2d = counterpart(nn.SparseConvTranspose2d, SparseConvolution)
SparseConvTranspose3d = counterpart(nn.SparseConvTranspose3d, SparseConvolution)
SparseConvTranspose4d = counterpart(nn.SparseConvTranspose4d, SparseConvolution)
SparseInverseConv1d = counterpart(nn.SparseInverseConv1d, SparseConvolution)
SparseInverseConv2d = counterpart(nn.SparseInverseConv2d, SparseConvolution)
SparseInverseConv3d = counterpart(nn.SparseInverseConv3d, SparseConvolution)
SparseInverseConv4d = counterpart(nn.SparseInverseConv4d, SparseConvolution)
SubMConv1d = counterpart(nn.SubMConv1d, SparseConvolution)
SubMConv2d = counterpart(nn.SubMConv2d, SparseConvolution)
SubMConv3d = counterpart(nn.SubMConv3d, SparseConvolution)
SubMConv4d = counterpart(nn.SubMConv4d, SparseConvolution)

DEFAULT_SPARSE_CONV_TYPES = set(SparseConvolution.__subclasses__())

__getattr__ = missing_names(__name__)
