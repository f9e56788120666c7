"""What torch expects of a device beside kernels: its module, storages, printing, autocast, and fused RNN cells."""

import contextlib
import functools
import re
from typing import Any

import torch

from phikernels.torch import internals
from phikernels.torch.aten import keys, schemas
from phikernels.torch.aten.device import structure
from phikernels.torch.aten.device.blocks import DeviceMemory
from phikernels.torch.aten.schemas import Operator

# Of the operators that autocast treats on the CPU, those that compute in low precision, and those that promote their
# operands themselves. The others compute in float32.
LOWER = re.compile(r"conv|mm$|_addmm_|matmul|^linear$|prelu|attention|vecdot")
PROMOTING = ("cat", "stack", "index_copy")


class DeviceModule:
    """`torch.<device>`, with the functions that torch and libraries look for in `torch.cuda`."""

    def __init__(self, memory: DeviceMemory) -> None:
        self._memory = memory

    def is_available(self) -> bool:
        return True

    is_initialized = is_available

    def _is_in_bad_fork(self) -> bool:
        return False

    def device_count(self) -> int:
        return 1

    def current_device(self) -> int:
        return 0

    def set_device(self, device: Any) -> None:
        chosen = torch.device(self._memory.device.type, device) if isinstance(device, int) else torch.device(device)
        structure.check_device(self._memory, chosen)

    def device(self, device: Any) -> contextlib.AbstractContextManager[None]:
        self.set_device(device)
        return contextlib.nullcontext()

    def synchronize(self, device: Any = None) -> None:
        self._memory.kind.synchronize(self._memory.place.device)

    def get_amp_supported_dtype(self) -> list[torch.dtype]:
        return [torch.float16, torch.bfloat16]

    # The device draws its random numbers from the CPU's generator.
    def manual_seed_all(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)

    manual_seed = manual_seed_all

    def get_rng_state(self, device: Any = None) -> torch.Tensor:
        return torch.get_rng_state()

    def set_rng_state(self, state: torch.Tensor, device: Any = None) -> None:
        torch.set_rng_state(state)


def adopt(memory: DeviceMemory, library: torch.library.Library, others: torch.library.Library) -> None:
    _allocate_storages(memory)
    internals.print_through(lambda tensor: tensor.detach().cpu() if tensor.device == memory.device else tensor)
    # With the first, `model.to` keeps each Parameter object, so tied weights stay tied and an optimizer stays valid.
    for key in (keys.DEVICE_AUTOGRAD, keys.DEVICE):
        library.impl("_has_compatible_shallow_copy_type", _can_share_data, key)
        library.impl("_thnn_fused_lstm_cell", _lstm_cell, key)
        library.impl("_thnn_fused_gru_cell", _gru_cell, key)
    # The device is now torch's accelerator, which a DataLoader asks for pinned memory. It gets ordinary memory.
    library.impl("_pin_memory", lambda tensor, device=None: tensor.clone(), "CPU")
    # In inference, a TransformerEncoder would turn a padded batch into a nested tensor, which the device cannot hold.
    torch.backends.mha.set_fastpath_enabled(False)
    others.fallback(torch.library.fallthrough_kernel, keys.DEVICE_AUTOCAST)
    for operator in map(schemas.operator_for, schemas.overloads().values()):
        if operator.has_kernel("AutocastCPU") and operator.base not in PROMOTING:
            library.impl(operator.overload, functools.partial(_autocast, operator, memory.device), keys.DEVICE_AUTOCAST)


def _allocate_storages(memory: DeviceMemory) -> None:
    """`torch.load` and `deepcopy` make bare storages. torch would crash for want of an allocator, which needs C++."""
    allocate = torch.UntypedStorage.__new__

    def new(cls: Any, *args: Any, device: Any = None, **kwargs: Any) -> Any:
        if device is None or torch.device(device).type != memory.device.type:
            return allocate(cls, *args, **kwargs, **({} if device is None else {"device": device}))
        structure.check_device(memory, torch.device(device))
        if not args or isinstance(args[0], int):
            return memory.storage(*args or [0])
        return memory.storage(len(args[0])).copy_(allocate(cls, *args))

    def blank(storage: Any) -> Any:
        return torch.UntypedStorage(device=storage.device)

    torch.UntypedStorage.new = blank  # type: ignore[assignment, method-assign]
    torch.UntypedStorage.__new__ = staticmethod(new)  # type: ignore[method-assign]


def _can_share_data(tensor: torch.Tensor, other: torch.Tensor) -> bool:
    return all(each.layout is torch.strided and not (each.is_meta or each.is_quantized) for each in (tensor, other))


def _autocast(operator: Operator, device: torch.device, /, *args: Any, **kwargs: Any) -> Any:
    dtype = torch.get_autocast_dtype(device.type) if LOWER.search(operator.base) else torch.float32

    def cast(value: Any) -> Any:
        is_eligible = isinstance(value, torch.Tensor) and value.device == device and value.is_floating_point()
        return value.to(dtype) if is_eligible and value.dtype != torch.float64 else value

    with internals.without_keys(internals.key_set(keys.DEVICE_AUTOCAST)):
        return operator.call(operator.mapped(cast, operator.bind(args, kwargs)))


# On any device but the CPU, torch's recurrent layers call these two operators, for which only CUDA has kernels.
def _lstm_cell(from_input: Any, from_hidden: Any, cell: Any, input_bias: Any = None, hidden_bias: Any = None) -> Any:
    gates = _biased(from_input, input_bias) + _biased(from_hidden, hidden_bias)
    admit, forget, candidate, emit = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(from_input: Any, from_hidden: Any, hidden: Any, input_bias: Any = None, hidden_bias: Any = None) -> Any:
    given, kept = _biased(from_input, input_bias).chunk(3, 1), _biased(from_hidden, hidden_bias).chunk(3, 1)
    reset, update = (given[0] + kept[0]).sigmoid(), (given[1] + kept[1]).sigmoid()
    candidate = (given[2] + reset * kept[2]).tanh()
    return candidate + update * (hidden - candidate), candidate


def _biased(gates: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return gates if bias is None else gates + bias
