"""DLPack on the host.

NumPy refuses bfloat16 and float8, so they cross as unsigned integers, with the type code in the capsule rewritten.
"""

import ctypes
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from phikernels.core.dtypes import BFLOAT16, DType

UINT_CODE, BFLOAT_CODE, FIRST_FLOAT8_CODE = 1, 4, 7
FLOAT8_FORMATS = ("e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
DTYPES: dict[int, DType] = {BFLOAT_CODE: BFLOAT16} | {
    code: np.dtype(getattr(ml_dtypes, f"float8_{name}")) for code, name in enumerate(FLOAT8_FORMATS, FIRST_FLOAT8_CODE)
}
CODES = {dtype: code for code, dtype in DTYPES.items()}
# In a DLTensor the type code follows the data pointer, the device (two int32) and the rank (int32).
CODE_OFFSET = ctypes.sizeof(ctypes.c_void_p) + 12
# A versioned capsule puts its version (two uint32), two pointers and its flags (uint64) before the DLTensor.
TENSOR_OFFSETS = {b"dltensor": 0, b"dltensor_versioned": 16 + 2 * ctypes.sizeof(ctypes.c_void_p)}

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _type_code(capsule: Any) -> ctypes.c_uint8:
    name = _capsule_name(capsule)
    return ctypes.c_uint8.from_address(_capsule_pointer(capsule, name) + TENSOR_OFFSETS[name] + CODE_OFFSET)


class _Relabelled:
    """A DLPack producer whose bfloat16 or float8 elements read as unsigned integers."""

    def __init__(self, source: Any) -> None:
        self.source = source
        self.dtype: DType | None = None

    def __dlpack__(self, **request: Any) -> Any:
        capsule = self.source.__dlpack__(**request)
        code = _type_code(capsule)
        if code.value in DTYPES:
            self.dtype, code.value = DTYPES[code.value], UINT_CODE
        return capsule


def to_numpy(source: Any) -> NDArray[Any]:
    producer = _Relabelled(source)
    array: NDArray[Any] = np.from_dlpack(producer)
    return array if producer.dtype is None else array.view(producer.dtype)


def from_numpy(array: NDArray[Any], **request: Any) -> Any:
    if array.dtype not in CODES:
        return array.__dlpack__(**request)
    capsule = array.view(f"u{array.itemsize}").__dlpack__(**request)
    _type_code(capsule).value = CODES[array.dtype]
    return capsule
