"""The vector unit that Numba compiles for. NUMBA_CPU_NAME and NUMBA_CPU_FEATURES change it."""

import ctypes
import functools
import platform
import sys

from numba.core.registry import cpu_target

# The triple, the processor's name, and its features.
DESCRIPTION: tuple[str, str, str] = cpu_target.target_context.codegen().magic_tuple()

_features = DESCRIPTION[2].split(",")
_is_arm = platform.machine().lower() in ("aarch64", "arm64")

HAS_MASK_REGISTERS = "+avx512bw" in _features
VECTOR_BYTES = 64 if HAS_MASK_REGISTERS else 32 if "+avx" in _features else 16
VECTOR_REGISTERS = 32 if HAS_MASK_REGISTERS or _is_arm else 16
CONVERTS_FLOAT16 = _is_arm or "+f16c" in _features
MULTIPLIES_BFLOAT16 = HAS_MASK_REGISTERS and "+avx512bf16" in _features

# Linux's call `arch_prctl`, its request for a state component, and the component that holds the matrix registers.
_MATRIX_REQUEST = (158, 0x1023, 18)


@functools.cache
def has_matrix_unit() -> bool:
    """Tell whether the processor multiplies bfloat16 with AMX, and Linux lets this process use it."""
    if "+amx-bf16" not in _features or sys.platform != "linux":
        return False
    return bool(ctypes.CDLL(None).syscall(*map(ctypes.c_long, _MATRIX_REQUEST)) == 0)
