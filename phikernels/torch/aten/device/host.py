"""Runs one of torch's CPU kernels for a call on the device, on views of the host's copies of its storages.

The kernel so sees the very strides and aliases that it would on the CPU, and its results keep theirs.
"""

from typing import Any

import torch

from phikernels.core import lists
from phikernels.errors import KernelNotFoundError
from phikernels.torch.aten.device import blocks
from phikernels.torch.aten.device.blocks import DeviceMemory
from phikernels.torch.aten.inference import spec_of
from phikernels.torch.aten.schemas import Named, Operator


def run(operator: Operator, named: Named, memory: DeviceMemory) -> Any:
    given = operator.tensors(named)
    twins = {id(each): memory.twin(each) for each in given if each.device == memory.device}
    on_host = operator.mapped(lambda each: twins.get(id(each), each), named)
    asked = [each.name for each in operator.attributes if each.kind == "Device" and named[each.name] is not None]
    on_host |= {name: torch.device("cpu") for name in asked if named[name].type == memory.device.type}
    # By the id of a storage on the host: that storage, and the device's that it stands for.
    pairs = [(twins[id(each)].untyped_storage(), each.untyped_storage()) for each in given if id(each) in twins]
    storages = {id(pair[0]): pair for pair in pairs}
    try:
        returned = operator.call(on_host)
    finally:
        # A kernel that fails may have written already.
        for tensor in operator.tensors(named, operator.writes):
            if id(tensor) in twins:
                _follow(tensor, twins[id(tensor)], memory)
    if any(on_host[name] is named[name] for name in asked):
        return returned
    borrowed = {id(each.untyped_storage()) for each in given if id(each) not in twins}

    def on_device(result: Any) -> Any:
        if not isinstance(result, torch.Tensor):
            return result
        if result.layout is not torch.strided or result.is_quantized or result.is_nested:
            raise KernelNotFoundError(f"{operator.name}: the device {memory.device.type} holds only dense tensors")
        if result.numel() and not result.data_ptr():
            # Autograd has tensors of zeros that own no memory.
            result = torch.zeros(result.shape, dtype=result.dtype, device="cpu")
        host = result.untyped_storage()
        if id(host) not in storages:
            storages[id(host)] = host, memory.storage(host.nbytes())
            tensor = memory.like(result, storages[id(host)][1])
            memory.block(tensor).hold(None, host.clone() if id(host) in borrowed or not host.resizable() else host)
            return tensor
        return memory.like(result, storages[id(host)][1])

    results = zip(operator.unpack(returned), operator.returned, strict=True)
    return operator.pack([None if name else lists.mapped(on_device, each) for each, name in results], named)


def _follow(tensor: torch.Tensor, twin: torch.Tensor, memory: DeviceMemory) -> None:
    """Make a tensor what the kernel has made its twin, which it may have resized or given another storage."""
    memory.wrote_twin(tensor)
    storage, host = tensor.untyped_storage(), twin.untyped_storage()
    is_replaced = host is not memory.block(tensor).host
    if is_replaced:
        storage = memory.storage(host.nbytes())
    memory.grow(storage, host.nbytes())
    if is_replaced or spec_of(tensor) != spec_of(twin) or tensor.storage_offset() != twin.storage_offset():
        blocks.point(tensor, storage, int(twin.storage_offset()), spec_of(twin))
        memory.block(tensor).hold(None, host)
