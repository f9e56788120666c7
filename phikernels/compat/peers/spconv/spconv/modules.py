"""The containers, where spconv 1 has them."""

from phikernels.compat.absent import missing_names

from .pytorch.modules import SparseModule, SparseSequential, is_sparse_conv, is_spconv_module

__all__ = ["SparseModule", "SparseSequential", "is_sparse_conv", "is_spconv_module"]

__getattr__ = missing_names(__name__)
