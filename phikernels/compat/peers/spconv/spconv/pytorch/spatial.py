"""The module that drops repeated sites."""

from phikernels.compat.absent import missing_names
from phikernels.torch import nn


class RemoveDuplicate(nn.SparseModule):
    """Keeps the first row of each site."""

    def forward(self, x: nn.SparseConvTensor) -> nn.SparseConvTensor:
        repeats = x._placed(may_repeat=True).repeats
        return x if repeats is None else x.select_by_index(repeats.firsts.thaw())


__getattr__ = missing_names(__name__)
