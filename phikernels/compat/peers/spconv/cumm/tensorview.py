"""The array wrapper that the Point2VoxelCPU classes take and return, and the names of fused activations."""

import enum
import types
from typing import Any

import numpy as np
from numpy.typing import NDArray

from phikernels.compat.absent import missing_names


class Tensor:
    """An array on the host."""

    def __init__(self, array: NDArray[Any]) -> None:
        self._array = array

    @property
    def shape(self) -> list[int]:
        return list(self._array.shape)

    @property
    def ndim(self) -> int:
        return self._array.ndim

    @property
    def size(self) -> int:
        return self._array.size

    def dim(self, axis: int) -> int:
        return int(self._array.shape[axis])

    def numpy(self) -> NDArray[Any]:
        """Return a copy."""
        return self._array.copy()

    def numpy_view(self) -> NDArray[Any]:
        return self._array

    def clone(self) -> "Tensor":
        return Tensor(self._array.copy())

    cpu = clone

    def __getattr__(self, name: str) -> Any:
        return missing_names(f"{__name__}.Tensor")(name)


def from_numpy(arr: NDArray[Any]) -> Tensor:
    return Tensor(np.asarray(arr))


from_const_numpy = from_numpy


class Activation(enum.Enum):
    None_ = 0
    ReLU = 1
    Sigmoid = 2
    LeakyReLU = 3


gemm = types.SimpleNamespace(Activation=Activation)

__getattr__ = missing_names(__name__)
