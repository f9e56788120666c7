"""Sparse layers with the arguments and checkpoints of spconv 2: `import phikernels.torch.nn as spconv`."""

from phikernels.torch.nn.containers import SparseModule, SparseSequential
from phikernels.torch.nn.layers import ConvAlgo, SparseConv3d, SparseInverseConv3d, SparseMaxPool3d, SubMConv3d
from phikernels.torch.nn.voxels import SparseConvTensor
from phikernels.torch.reductions import scatter, segment_csr

__all__ = [
    "ConvAlgo",
    "SparseConv3d",
    "SparseConvTensor",
    "SparseInverseConv3d",
    "SparseMaxPool3d",
    "SparseModule",
    "SparseSequential",
    "SubMConv3d",
    "scatter",
    "segment_csr",
]
