"""spconv's names for its algorithms, which have no effect here."""

import enum

from phikernels.compat.absent import missing_names
from phikernels.torch.nn import ConvAlgo

__all__ = ["AlgoHint", "ConvAlgo"]


class AlgoHint(enum.Enum):
    NoHint = 0
    # The spelling is spconv's.
    Fowrard = 1
    BackwardInput = 2
    BackwardWeight = 4


__getattr__ = missing_names(__name__)
