"""Differentiable functions: the sum of sparse tensors, and convolution and pooling along given pairs."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from cumm.tensorview import Activation

from phikernels.compat.absent import missing_names, refusing
from phikernels.torch.nn import sparse_add as sparse_add

from ..left_out import IMPLICIT_GEMM
from . import ops
from .core import SparseConvTensor as SparseConvTensor
from .hash import HashTable as HashTable

T = TypeVar("T")


def _convolution(inverse: bool, subm: bool) -> Callable[..., torch.Tensor]:
    def apply(
        features: torch.Tensor,
        filters: torch.Tensor,
        indice_pairs: torch.Tensor,
        indice_pair_num: torch.Tensor,
        num_activate_out: int,
        algo: Any,
        timer: Any = None,
        bias: torch.Tensor | None = None,
        act_alpha: float = 0.0,
        act_beta: float = 0.0,
        act_type: Activation = Activation.None_,
    ) -> torch.Tensor:
        pairs = indice_pairs, indice_pair_num, num_activate_out
        return ops.indice_conv(
            features, filters, *pairs, inverse, subm, algo, timer, bias, act_alpha, act_beta, act_type
        )

    return apply


def identity_decorator(func: T) -> T:
    return func


sparse_add_hash_based = sparse_add
indice_conv = _convolution(inverse=False, subm=False)
indice_inverse_conv = _convolution(inverse=True, subm=False)
indice_subm_conv = _convolution(inverse=False, subm=True)
indice_maxpool = ops.indice_maxpool
implicit_gemm = refusing(f"{__name__}.implicit_gemm", IMPLICIT_GEMM)
indice_maxpool_implicit_gemm = refusing(f"{__name__}.indice_maxpool_implicit_gemm", IMPLICIT_GEMM)
indice_avgpool_implicit_gemm = refusing(f"{__name__}.indice_avgpool_implicit_gemm", IMPLICIT_GEMM)


# spconv's autograd functions, of which programs use only `apply`.
class SparseConvFunction:
    apply = staticmethod(indice_conv)


class SparseInverseConvFunction:
    apply = staticmethod(indice_inverse_conv)


class SubMConvFunction:
    apply = staticmethod(indice_subm_conv)


class SparseMaxPoolFunction:
    apply = staticmethod(indice_maxpool)


class SparseImplicitGemmFunction:
    apply = staticmethod(implicit_gemm)


class SparseMaxPoolImplicitGemmFunction:
    apply = staticmethod(indice_maxpool_implicit_gemm)


class SparseAvgPoolImplicitGemmFunction:
    apply = staticmethod(indice_avgpool_implicit_gemm)


__getattr__ = missing_names(__name__)
