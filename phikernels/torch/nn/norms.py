"""Normalisation of each sample of a batch by its own sites."""

from typing import Any

import torch

from phikernels.core import attributes
from phikernels.errors import InvalidArgumentError
from phikernels.torch.nn.modules import SparseModule
from phikernels.torch.nn.pooling import samples_of
from phikernels.torch.nn.voxels import SparseConvTensor, require_sparse
from phikernels.torch.reductions import gather_coo, scatter


class SparseGroupNorm(SparseModule):
    """Normalise each group of channels over the sites of each sample, with the arguments of `torch.nn.GroupNorm`.

    Cells with no site are not counted. Half types are computed in float32, and the output has the input's dtype.
    """

    weight: torch.Tensor | None
    bias: torch.Tensor | None

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.num_groups = attributes.integer("num_groups", num_groups, 1)
        self.num_channels = attributes.integer("num_channels", num_channels, 1)
        if self.num_channels % self.num_groups:
            raise InvalidArgumentError(f"num_groups={num_groups} must divide num_channels={num_channels}")
        self.eps, self.affine = attributes.real("eps", eps), affine
        for name in ("weight", "bias"):
            values = torch.empty(self.num_channels, device=device, dtype=dtype)
            self.register_parameter(name, torch.nn.Parameter(values) if affine else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Set the weight to ones and the bias to zeros."""
        if self.weight is not None and self.bias is not None:
            torch.nn.init.ones_(self.weight)
            torch.nn.init.zeros_(self.bias)

    def forward(self, input: SparseConvTensor) -> SparseConvTensor:
        require_sparse("a sparse layer's input", input)
        features, samples, batch_size = input.features, samples_of(input), input._grid()[0]
        if features.shape[1] != self.num_channels:
            raise InvalidArgumentError(f"input has {features.shape[1]} channels, but the layer has {self.num_channels}")

        def means(values: torch.Tensor) -> torch.Tensor:
            """Return the mean of each channel's group in each sample."""
            by_channel = scatter(values, samples, dim=0, dim_size=batch_size, reduce="mean")
            grouped = by_channel.view(batch_size, self.num_groups, self.num_channels // self.num_groups)
            return grouped.mean(2, keepdim=True).expand_as(grouped).flatten(1)

        exact = features.to(torch.promote_types(features.dtype, torch.float32))
        centred = exact - gather_coo(means(exact), samples)
        scale = (means(centred.square()) + self.eps).rsqrt()
        out = centred * gather_coo(scale if self.weight is None else scale * self.weight, samples)
        return input.replace_feature((out if self.bias is None else out + self.bias).to(features.dtype))

    def extra_repr(self) -> str:
        return f"{self.num_groups}, {self.num_channels}, eps={self.eps}, affine={self.affine}"


class SparseInstanceNorm(SparseGroupNorm):
    """Normalise each channel over the sites of each sample. It keeps no running statistics.

    As in `torch.nn.InstanceNorm1d`, it has a weight and a bias only if `affine` is true.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        *,
        affine: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        self.num_features = attributes.integer("num_features", num_features, 1)
        super().__init__(num_features, num_features, eps, affine, device, dtype)
