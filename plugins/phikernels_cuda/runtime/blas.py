"""Multiplies dense matrices with cuBLAS, which is optional."""

import functools

import numpy as np

from phikernels_cuda.runtime.arrays import Array, address
from phikernels_cuda.runtime.devices import cupy

# The values of CUDA's enum cudaDataType.
DATA_TYPES = {"float32": 0, "float16": 2, "bfloat16": 14}
ONE, ZERO = np.ones(1, np.float32), np.zeros(1, np.float32)


@functools.cache
def is_installed() -> bool:
    try:
        cupy.cuda.cublas  # noqa: B018
    except ImportError:
        return False
    return True


def multiply(
    a: Array, b: Array, out: Array, *, transpose_a: bool = False, transpose_b: bool = False, tf32: bool
) -> None:
    """Write `a @ b` to the float32 `out`. No matrix may be empty.

    This is not `cupy.matmul`, which rounds a product of half types to that type, and takes TF32 from a global setting.
    """
    cublas, data_type = cupy.cuda.cublas, DATA_TYPES[a.dtype.name]
    rounds = tf32 and a.dtype == np.float32
    # cuBLAS reads matrices by columns, so it is asked for the transpose, b.T @ a.T.
    cublas.gemmEx(
        cupy.cuda.get_cublas_handle(),
        *(cublas.CUBLAS_OP_T if flag else cublas.CUBLAS_OP_N for flag in (transpose_b, transpose_a)),
        *(out.shape[1], out.shape[0], a.shape[0 if transpose_a else 1]),
        *(ONE.ctypes.data, address(b), data_type, b.shape[1], address(a), data_type, a.shape[1]),
        *(ZERO.ctypes.data, address(out), DATA_TYPES["float32"], out.shape[1]),
        cublas.CUBLAS_COMPUTE_32F_FAST_TF32 if rounds else cublas.CUBLAS_COMPUTE_32F,
        cublas.CUBLAS_GEMM_DEFAULT,
    )
