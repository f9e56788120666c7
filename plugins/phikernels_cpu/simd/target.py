"""The vector unit that Numba compiles for. NUMBA_CPU_NAME and NUMBA_CPU_FEATURES change it."""

import platform

from numba.core.registry import cpu_target

# The triple, the processor's name, and its features.
DESCRIPTION: tuple[str, str, str] = cpu_target.target_context.codegen().magic_tuple()

_features = DESCRIPTION[2].split(",")
_is_arm = platform.machine().lower() in ("aarch64", "arm64")

HAS_MASK_REGISTERS = "+avx512bw" in _features
VECTOR_BYTES = 64 if HAS_MASK_REGISTERS else 32 if "+avx" in _features else 16
VECTOR_REGISTERS = 32 if HAS_MASK_REGISTERS or _is_arm else 16
CONVERTS_FLOAT16 = _is_arm or "+f16c" in _features
