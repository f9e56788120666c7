"""`log(sum(exp(src)))` by an index."""

from phikernels.compat.absent import missing_names
from phikernels.torch import reductions
from phikernels.torch.reductions import plain
from phikernels.torch.reductions.scripting import recorded_as

__all__ = ["scatter_logsumexp"]
__getattr__ = missing_names(__name__)

scatter_logsumexp = recorded_as(plain.scatter_logsumexp)(reductions.scatter_logsumexp)
