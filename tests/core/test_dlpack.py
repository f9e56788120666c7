import numpy as np
import pytest
from core.mocks import X

import phikernels as phi


class Producer:
    """Offers an array by DLPack alone."""

    def __init__(self, source):
        self.__dlpack__, self.__dlpack_device__ = source.__dlpack__, source.__dlpack_device__


@pytest.mark.parametrize("dtype", ["float32", "int64", "uint16", "bfloat16"])
def test_a_round_trip_shares_memory_and_keeps_dtype_and_strides(dtype):
    array = np.arange(6).astype(dtype).reshape(2, 3).T
    back = phi.tensor(Producer(phi.tensor(array)))
    assert (back.dtype, back.data.tolist()) == (array.dtype, array.tolist())
    assert np.shares_memory(back.data, array)


def test_numpy_takes_a_tensor_and_an_op_takes_a_producer():
    assert np.shares_memory(np.from_dlpack(phi.tensor(X)), X)
    assert phi.infer("relu", Producer(X)) == phi.Meta((2,), "float32")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_torch_shares_memory_in_both_directions(dtype):
    torch = pytest.importorskip("torch")
    source = torch.tensor([1.5, -2], dtype=getattr(torch, dtype))
    x = phi.tensor(source)
    back = torch.from_dlpack(x)
    assert (x.dtype, x.data.tolist()) == (dtype, [1.5, -2])
    assert (back.dtype, back.data_ptr()) == (source.dtype, source.data_ptr())
    with pytest.raises(phi.InvalidArgumentError, match="data cannot be shared by DLPack"):
        phi.tensor(source.requires_grad_())


def test_a_frozen_tensor_leaves_only_as_a_copy():
    frozen = phi.tensor(X).freeze()
    assert not np.shares_memory(np.from_dlpack(frozen), frozen.data)
    with pytest.raises(BufferError, match="only as a copy"):
        np.from_dlpack(frozen, copy=False)


def test_what_dlpack_cannot_carry_is_refused(device):
    with pytest.raises(phi.InvalidArgumentError, match="ragged tensor is not an array"):
        np.from_dlpack(phi.ragged(X, lengths=[2]))
    with pytest.raises(BufferError, match="does not export DLPack"):
        np.from_dlpack(phi.tensor(X, place="mock"))
    foreign = Producer(X)
    foreign.__dlpack_device__ = lambda: (99, 0)
    with pytest.raises(phi.InvalidArgumentError, match="device type 99, which no plugin manages"):
        phi.tensor(foreign)


def test_a_reversed_view_is_exported_as_a_copy():
    reversed_view = phi.tensor(np.arange(3.0)[::-1])
    exported = np.from_dlpack(reversed_view)
    assert (exported.tolist(), exported.strides) == ([2, 1, 0], (8,))
    with pytest.raises(BufferError, match="only as a copy"):
        np.from_dlpack(reversed_view, copy=False)
