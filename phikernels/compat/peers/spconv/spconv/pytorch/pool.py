"""The pooling layers."""

from phikernels.compat.absent import missing_names
from phikernels.torch import nn
from phikernels.torch.nn import pooling
from phikernels.torch.nn.pooling import SparseGlobalAvgPool as SparseGlobalAvgPool
from phikernels.torch.nn.pooling import SparseGlobalMaxOrAvgPool as SparseGlobalMaxOrAvgPool
from phikernels.torch.nn.pooling import SparseGlobalMaxPool as SparseGlobalMaxPool

from ..core import ConvAlgo as ConvAlgo
from .core import SparseConvTensor as SparseConvTensor
from .dialect import SPCONV, counterpart
from .modules import SparseModule as SparseModule


class SparseMaxPool(pooling.SparseMaxPool):
    _dialect = SPCONV


class SparseAvgPool(pooling.SparseAvgPool):
    _dialect = SPCONV._replace(algo=ConvAlgo.MaskImplicitGemm)


SparseMaxPool1d = counterpart(nn.SparseMaxPool1d, SparseMaxPool)
SparseMaxPool2d = counterpart(nn.SparseMaxPool2d, SparseMaxPool)
SparseMaxPool3d = counterpart(nn.SparseMaxPool3d, SparseMaxPool)
SparseMaxPool4d = counterpart(nn.SparseMaxPool4d, SparseMaxPool)
SparseAvgPool1d = counterpart(nn.SparseAvgPool1d, SparseAvgPool)
SparseAvgPool2d = counterpart(nn.SparseAvgPool2d, SparseAvgPool)
SparseAvgPool3d = counterpart(nn.SparseAvgPool3d, SparseAvgPool)

ALL_POOL_LAYERS = {SparseMaxPool, SparseAvgPool, *SparseMaxPool.__subclasses__(), *SparseAvgPool.__subclasses__()}

__getattr__ = missing_names(__name__)
