"""The module that drops repeated sites."""

from phikernels.compat.absent import missing_names
from phikernels.torch import nn
from phikernels.torch.nn.sites import repeats_in


class RemoveDuplicate(nn.SparseModule):
    """Keeps the first row of each site."""

    def forward(self, x: nn.SparseConvTensor) -> nn.SparseConvTensor:
        repeats = repeats_in(*x._placed())
        return x if repeats is None else x.select_by_index(repeats.chosen("amin"))


__getattr__ = missing_names(__name__)
