"""spconv 2.3's module tree, over the layers of `phikernels.torch.nn`. docs/migrating.md lists the differences."""

from phikernels.compat.absent import explain_missing_modules, missing_names

from . import constants
from .__version__ import __version__
from .core import AlgoHint, ConvAlgo
from .left_out import MODULES

__all__ = ["SPCONV_VERSION_NUMBERS", "AlgoHint", "ConvAlgo", "__version__", "constants"]

SPCONV_VERSION_NUMBERS = [int(part) for part in __version__.split(".")]

explain_missing_modules(__name__, MODULES)
__getattr__ = missing_names(__name__, dict.fromkeys(["pytorch", "utils"], "import that module first, as in spconv"))
