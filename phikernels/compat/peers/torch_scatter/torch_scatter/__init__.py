"""Stands in for torch_scatter 2.1, with the functions of `phikernels.torch`.

Only the minima and maxima are defined here. As in torch_scatter, they pass over masked values: NaN, and the infinity
that loses every comparison. Masked attention relies on the maximum of nothing but -inf being finite.

A scripted, traced or exported program gets torch's own operators for the functions that are marked `recorded_as`.

As in torch_scatter, the names `scatter`, `segment_coo` and `segment_csr` are functions, which hide the modules of
those names.
"""

from phikernels.compat.absent import explain_missing_modules, missing_names
from phikernels.torch.reductions.scripting import cuda_version as _cuda_version

from . import _operators, composite, utils
from .composite import scatter_log_softmax, scatter_logsumexp, scatter_softmax, scatter_std
from .scatter import scatter, scatter_add, scatter_max, scatter_mean, scatter_min, scatter_mul, scatter_sum
from .segment_coo import (
    gather_coo,
    segment_add_coo,
    segment_coo,
    segment_max_coo,
    segment_mean_coo,
    segment_min_coo,
    segment_sum_coo,
)
from .segment_csr import (
    gather_csr,
    segment_add_csr,
    segment_csr,
    segment_max_csr,
    segment_mean_csr,
    segment_min_csr,
    segment_sum_csr,
)

__version__ = "2.1.2"
__all__ = [
    "__version__",
    "composite",
    "gather_coo",
    "gather_csr",
    "scatter",
    "scatter_add",
    "scatter_log_softmax",
    "scatter_logsumexp",
    "scatter_max",
    "scatter_mean",
    "scatter_min",
    "scatter_mul",
    "scatter_softmax",
    "scatter_std",
    "scatter_sum",
    "segment_add_coo",
    "segment_add_csr",
    "segment_coo",
    "segment_csr",
    "segment_max_coo",
    "segment_max_csr",
    "segment_mean_coo",
    "segment_mean_csr",
    "segment_min_coo",
    "segment_min_csr",
    "segment_sum_coo",
    "segment_sum_csr",
    "utils",
]

cuda_version = _cuda_version()
_operators.define_all(globals())

__getattr__ = missing_names(__name__)
explain_missing_modules(__name__, {f"{__name__}.testing": "it serves only that library's own tests"})
