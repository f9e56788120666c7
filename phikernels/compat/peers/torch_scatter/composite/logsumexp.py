"""`log(sum(exp(src)))` by an index."""

from phikernels.compat.absent import missing_names
from phikernels.torch.reductions import scatter_logsumexp

__all__ = ["scatter_logsumexp"]
__getattr__ = missing_names(__name__)
