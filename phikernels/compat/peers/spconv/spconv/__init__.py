"""spconv's module tree, over the layers of `phikernels.torch.nn`. docs/migrating.md lists the differences.

`spconv.pytorch` is spconv 2.3. The layers at this level are those of spconv 1.
"""

from phikernels.compat.absent import explain_missing_modules, missing_names

from . import constants, conv, modules, utils
from .__version__ import SPCONV_VERSION_NUMBERS, __version__
from .conv import (
    SparseConv2d,
    SparseConv3d,
    SparseConvTranspose2d,
    SparseConvTranspose3d,
    SparseInverseConv2d,
    SparseInverseConv3d,
    SubMConv2d,
    SubMConv3d,
)
from .core import AlgoHint, ConvAlgo
from .left_out import MODULES
from .modules import SparseSequential
from .pytorch import (
    AddTable,
    ConcatTable,
    Identity,
    JoinTable,
    RemoveGrid,
    SparseConvTensor,
    SparseMaxPool2d,
    SparseMaxPool3d,
    SparseModule,
    ToDense,
)
from .pytorch.core import scatter_nd

__all__ = [
    "SPCONV_VERSION_NUMBERS", "AddTable", "AlgoHint", "ConcatTable", "ConvAlgo", "Identity", "JoinTable", "RemoveGrid",
    "SparseConv2d", "SparseConv3d", "SparseConvTensor", "SparseConvTranspose2d", "SparseConvTranspose3d",
    "SparseInverseConv2d", "SparseInverseConv3d", "SparseMaxPool2d", "SparseMaxPool3d", "SparseModule",
    "SparseSequential", "SubMConv2d", "SubMConv3d", "ToDense", "__version__", "constants", "conv", "modules",
    "scatter_nd", "utils",
]  # fmt: skip

explain_missing_modules(__name__, MODULES)
__getattr__ = missing_names(__name__)
