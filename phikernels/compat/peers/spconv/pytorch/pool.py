"""The pooling layers."""

from phikernels.compat.absent import missing_names
from phikernels.torch import nn
from phikernels.torch.nn import pooling
from phikernels.torch.nn.pooling import SparseGlobalAvgPool as SparseGlobalAvgPool
from phikernels.torch.nn.pooling import SparseGlobalMaxOrAvgPool as SparseGlobalMaxOrAvgPool
from phikernels.torch.nn.pooling import SparseGlobalMaxPool as SparseGlobalMaxPool

from ..core import ConvAlgo as ConvAlgo
from .core import SparseConvTensor as SparseConvTensor
from .modules import SparseModule as SparseModule
from .windowed import Windowed


class SparseMaxPool(pooling.SparseMaxPool, Windowed):
    pass


class SparseAvgPool(pooling.SparseAvgPool, Windowed):
    _usual_algo = ConvAlgo.MaskImplicitGemm


class SparseMaxPool1d(nn.SparseMaxPool1d, SparseMaxPool):
    pass


class SparseMaxPool2d(nn.SparseMaxPool2d, SparseMaxPool):
    pass


class SparseMaxPool3d(nn.SparseMaxPool3d, SparseMaxPool):
    pass


class SparseMaxPool4d(nn.SparseMaxPool4d, SparseMaxPool):
    pass


class SparseAvgPool1d(nn.SparseAvgPool1d, SparseAvgPool):
    pass


class SparseAvgPool2d(nn.SparseAvgPool2d, SparseAvgPool):
    pass


class SparseAvgPool3d(nn.SparseAvgPool3d, SparseAvgPool):
    pass


ALL_POOL_LAYERS = {SparseMaxPool, SparseAvgPool, *SparseMaxPool.__subclasses__(), *SparseAvgPool.__subclasses__()}

__getattr__ = missing_names(__name__)
