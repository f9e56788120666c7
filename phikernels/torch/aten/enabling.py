"""`enable`: a backend's kernels for torch's own operators, on tensors that stay where torch keeps them."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from phikernels.core.devices import CPU, Place
from phikernels.dispatcher import settings
from phikernels.errors import BackendUnavailableError, InvalidArgumentError
from phikernels.registry import discovery
from phikernels.registry.places import as_place
from phikernels.registry.tables import registry
from phikernels.tensors.base import Tensor
from phikernels.torch.aten import interception, keys, observation, routes, schemas
from phikernels.torch.aten.operands import Declined
from phikernels.torch.aten.schemas import Named, Operator
from phikernels.torch.memory import crossing, devices
from phikernels.torch.memory.threads import torch_options


class TorchMemory:
    """Memory that torch allocates. Results are copied into it, since torch could not resize a kernel's array."""

    def __init__(self, device: torch.device, place: Place) -> None:
        self.device, self.place = device, place

    def read(self, tensor: torch.Tensor) -> Tensor:
        return crossing.to_phi(tensor, "an argument")

    def write(self, tensor: torch.Tensor, values: Tensor) -> None:
        source = crossing.to_torch(values.to(self.place))
        if source.data_ptr() != tensor.data_ptr() or not tensor.is_contiguous():
            tensor.copy_(source)


HOST_MEMORY = TorchMemory(devices.HOST, CPU)


@contextlib.contextmanager
def enable(backend: str, *, ops: Iterable[str] | None = None, skip: Iterable[str] = ()) -> Iterator[None]:
    """Serve torch's own operators with a backend's kernels, within a `with` block on this thread.

    That includes the backward passes that the block starts. What the backend lacks or declines runs in torch. If the
    backend is on a device of its own, each call's tensors are copied there and back; `use_device` keeps them there.

    ops: only the ops that match one of these globs, such as "aten.*_norm".
    skip: none of the ops that match one of these.
    """
    found = discovery.find_backend(backend)
    wanted, skipped = ("*",) if ops is None else _globs("ops", ops), _globs("skip", skip)
    served = routes.served_ops(registry.revision, (backend,), wanted, skipped)
    # Its plugin fails only now if one of those kernels does not fit its schema.
    discovery.find_backend(backend)
    if reason := registry.unavailable(found):
        raise BackendUnavailableError(f"the backend {backend} cannot run here: {reason}")
    callers = (each for name in served for each in routes.callers_of(schemas.operator_for(schemas.overloads()[name])))
    operators = {each for each in callers if not (each.is_structural or routes.matches(each.name, skipped))}
    with interception.intercepting(operators, functools.partial(_serve, backend, operators, served)):
        yield


def _globs(argument: str, given: Iterable[str]) -> tuple[str, ...]:
    globs = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    for each in globs:
        if not isinstance(each, str):
            raise InvalidArgumentError(f"enable: {argument} must be names or globs of ops, got {given!r}")
        if not any(mark in each for mark in "*?["):
            discovery.find_op(each if "." in each else f"aten.{each}")
        if not any(routes.matches(name, [each]) for name in schemas.overloads()):
            raise InvalidArgumentError(f"enable: no op matches {each!r} in {argument}; names start with 'aten.'")
    return globs


def _device_of(operator: Operator, named: Named) -> torch.device:
    """Return the one device of a call. torch also takes a host tensor with no axes beside tensors on a GPU."""
    tensors = operator.tensors(named)
    found = {each.device for each in tensors if each.dim() or not each.is_cpu}
    found |= {named[each.name] for each in operator.attributes if each.kind == "Device"} - {None}
    if len(found) > 1 or named.get("pin_memory") or named.get("layout") not in (None, torch.strided):
        raise Declined
    return found.pop() if found else devices.HOST


def _serve(backend: str, operators: set[Operator], served: set[str], operator: Operator, named: Named, _: Any) -> Any:
    if operator not in operators:
        raise Declined
    device, memory = _device_of(operator, named), HOST_MEMORY
    if device.type != "cpu":
        joined = devices.joined(registry.revision, device)
        if joined is None or joined.place.kind != as_place(registry.backends[backend].place).kind:
            raise Declined
        memory = TorchMemory(device, joined.place)
    options = settings.changed(options_of_torch(), backends=(backend,))
    with keys.plainly(), devices.torch_stream(device):
        results = routes.run(routes.find(operator, named, served, memory, options), memory)
    routes.count_writes(operator, named)
    return operator.pack(results, named)


def options_of_torch() -> settings.Settings:
    """Return the options in force, with torch's threads and its wish for determinism."""
    options = torch_options()
    return settings.changed(options, deterministic=True) if torch.are_deterministic_algorithms_enabled() else options


@contextlib.contextmanager
def observed() -> Iterator[None]:
    """Show traces and watchers every call that torch computes on the host, except those that need no kernel."""
    every = map(schemas.operator_for, schemas.overloads().values())
    operators = {each for each in every if not (each.is_composite or each.is_structural or each.is_factory)}

    is_inside = contextvars.ContextVar("phikernels_in_torch", default=False)

    def serve(operator: Operator, named: Named, in_torch: Callable[[], Any]) -> Any:
        # The calls that torch's own kernel makes are not the program's.
        if operator not in operators or is_inside.get() or _device_of(operator, named).type != "cpu":
            raise Declined
        token = is_inside.set(True)
        try:
            return observation.in_torch(operator, named, HOST_MEMORY, in_torch)
        finally:
            is_inside.reset(token)

    with interception.intercepting(operators, serve):
        yield
