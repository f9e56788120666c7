"""DLPack on the host. NumPy refuses bfloat16, so it crosses as uint16 with the capsule's type code rewritten."""

import ctypes
from typing import Any

import numpy as np
from numpy.typing import NDArray

from phikernels.dtypes import BFLOAT16

UINT_CODE, BFLOAT_CODE = 1, 4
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
    """A DLPack producer whose bfloat16 reads as uint16."""

    def __init__(self, source: Any) -> None:
        self.source = source
        self.is_bfloat16 = False

    def __dlpack__(self, **request: Any) -> Any:
        capsule = self.source.__dlpack__(**request)
        code = _type_code(capsule)
        if code.value == BFLOAT_CODE:
            self.is_bfloat16, code.value = True, UINT_CODE
        return capsule


def to_numpy(source: Any) -> NDArray[Any]:
    producer = _Relabelled(source)
    array: NDArray[Any] = np.from_dlpack(producer)
    return array.view(BFLOAT16) if producer.is_bfloat16 else array


def from_numpy(array: NDArray[Any], **request: Any) -> Any:
    if array.dtype != BFLOAT16:
        return array.__dlpack__(**request)
    capsule = array.view(np.uint16).__dlpack__(**request)
    _type_code(capsule).value = BFLOAT_CODE
    return capsule
