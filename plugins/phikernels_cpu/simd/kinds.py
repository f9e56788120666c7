"""The Numba types of the vector language, and how their values cross from Python."""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import NativeValue, models, register_model, unbox


class Half(types.Type):
    """float16 or bfloat16 in memory. It has no arithmetic: loading widens it, and storing rounds."""


class Pointer(types.CPointer):
    """A C-contiguous array as its first element's address. It is indexed flat, with no checks and no wraparound."""


class Vector(types.Type):
    def __init__(self, dtype: Any, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        super().__init__(f"Vector({dtype}, {lanes})")


class Mask(types.Type):
    """One flag for each lane. As the columns to load or store, it also says in which dtype they are computed."""

    def __init__(self, dtype: Any, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        super().__init__(f"Mask({dtype}, {lanes})")


class Tile(types.Type):
    """A small matrix in registers. Each row is several `pieces`, each a `vector` that fills one register."""

    def __init__(self, vector: Vector, pieces: int, rows: int) -> None:
        self.vector, self.pieces, self.rows = vector, pieces, rows
        super().__init__(f"Tile({vector}, {pieces}, {rows})")


class Strip(types.Type):
    """How many columns, and rows, a loop works on at once. It is passed as an argument, and fixed by compiling.

    If it is not `masked`, the width that it is used on is a multiple of `lanes`. `purpose` names the rule that
    chose it, so that the strips for all other widths can be listed.
    """

    def __init__(self, dtype: Any, lanes: int, rows: int, masked: bool, purpose: str) -> None:
        self.dtype, self.lanes, self.rows, self.masked, self.purpose = dtype, lanes, rows, masked, purpose
        super().__init__(f"Strip({dtype}, {lanes}, {rows}, {masked}, {purpose})")

    @property
    def mask_bytes(self) -> int:
        """The size of a packed mask, which has a bit for each lane."""
        return max(self.lanes // 8, 1)


FLOAT16, BFLOAT16 = Half("float16_bits"), Half("bfloat16_bits")


def element_type(dtype: np.dtype[Any]) -> Any:
    return {"float16": FLOAT16, "bfloat16": BFLOAT16}.get(dtype.name) or numba.from_dtype(dtype)


def _represent(kind: type, llvm_type: Any) -> None:
    register_model(kind)(lambda manager, t: models.PrimitiveModel(manager, t, llvm_type(manager, t)))


_represent(Half, lambda manager, t: ir.IntType(16))
_represent(Strip, lambda manager, t: ir.IntType(8))
_represent(Mask, lambda manager, t: ir.VectorType(ir.IntType(1), t.lanes))
_represent(Vector, lambda manager, t: ir.VectorType(manager.lookup(t.dtype).get_value_type(), t.lanes))
_represent(Tile, lambda manager, t: ir.ArrayType(manager.lookup(t.vector).get_value_type(), t.rows * t.pieces))
register_model(Pointer)(models.PointerModel)


@unbox(Pointer)
def _unbox_pointer(kind: Pointer, array: Any, unboxer: Any) -> Any:
    # NumPy's ABI puts the data pointer right after the object's header.
    builder = unboxer.builder
    field = builder.gep(builder.bitcast(array, ir.IntType(8).as_pointer()), [ir.IntType(32)(object.__basicsize__)])
    return NativeValue(builder.load(builder.bitcast(field, unboxer.context.get_value_type(kind).as_pointer())))


@unbox(Strip)
def _unbox_strip(kind: Strip, strip: Any, unboxer: Any) -> Any:
    return NativeValue(ir.IntType(8)(0))
