"""The one cuBLAS call that the backend makes, on raw addresses and in column-major order as the real one is."""

import ctypes

import ml_dtypes
import numpy as np

CUBLAS_OP_N, CUBLAS_OP_T = 0, 1
CUBLAS_COMPUTE_32F, CUBLAS_COMPUTE_32F_FAST_TF32 = 68, 77
CUBLAS_GEMM_DEFAULT = -1
_DTYPES = {0: np.float32, 2: np.float16, 14: ml_dtypes.bfloat16}


def _matrix(address, data_type, leading, rows, columns):
    assert leading == rows > 0 and columns > 0, "the backend's matrices are packed, and never empty"
    dtype = np.dtype(_DTYPES[data_type])
    memory = (ctypes.c_char * (rows * columns * dtype.itemsize)).from_address(address)
    return np.ndarray((rows, columns), dtype, memory, order="F")


def _operand(operation, address, data_type, leading, rows, columns, compute_type):
    if operation == CUBLAS_OP_T:
        return _operand(CUBLAS_OP_N, address, data_type, leading, columns, rows, compute_type).T
    values = _matrix(address, data_type, leading, rows, columns).astype(np.float32)
    if compute_type == CUBLAS_COMPUTE_32F_FAST_TF32:
        assert data_type == 0
        return (values.view(np.uint32) + 0x1000 & 0xFFFFE000).view(np.float32)
    return values


def gemmEx(handle, op_a, op_b, m, n, k, alpha, a, a_type, lda, b, b_type, ldb, beta, c, c_type, ldc, compute, algo):
    assert (ctypes.c_float.from_address(alpha).value, ctypes.c_float.from_address(beta).value) == (1, 0)
    left, right = _operand(op_a, a, a_type, lda, m, k, compute), _operand(op_b, b, b_type, ldb, k, n, compute)
    with np.errstate(all="ignore"):
        _matrix(c, c_type, ldc, m, n)[...] = left @ right
