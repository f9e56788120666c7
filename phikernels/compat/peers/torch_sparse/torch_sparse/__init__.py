"""Stands in for the part of torch_sparse 0.6 that triplets, `matmul` and PyG's layers use, outside TorchScript."""

import torch

from phikernels.compat.absent import explain_missing_modules, missing_names

from .storage import SparseStorage
from .tensor import SparseTensor, cat, coalesce

__version__ = "0.6.18"

fill_diag, remove_diag, set_diag = SparseTensor.fill_diag, SparseTensor.remove_diag, SparseTensor.set_diag
index_select, masked_select_nnz = SparseTensor.index_select, SparseTensor.masked_select_nnz
matmul, mul, t = SparseTensor.matmul, SparseTensor.mul, SparseTensor.t
max, mean, min, sum = SparseTensor.max, SparseTensor.mean, SparseTensor.min, SparseTensor.sum

__all__ = [
    "SparseStorage",
    "SparseTensor",
    "__version__",
    "cat",
    "coalesce",
    "fill_diag",
    "index_select",
    "masked_select_nnz",
    "matmul",
    "max",
    "mean",
    "min",
    "mul",
    "remove_diag",
    "set_diag",
    "sum",
    "t",
]

torch.serialization.add_safe_globals([SparseStorage, SparseTensor])

__getattr__ = missing_names(__name__)
explain_missing_modules(__name__)
