"""The functions that are built from several reductions."""

from phikernels.compat.absent import missing_names

from .logsumexp import scatter_logsumexp
from .softmax import scatter_log_softmax, scatter_softmax
from .std import scatter_std

__all__ = ["scatter_log_softmax", "scatter_logsumexp", "scatter_softmax", "scatter_std"]
__getattr__ = missing_names(__name__)
