"""Serves each call on the device: by a kernel, else by a decomposition, else on the host."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from phikernels.core import lists
from phikernels.core.caches import cache
from phikernels.dispatcher import settings
from phikernels.dispatcher.notices import warn_once
from phikernels.errors import FallbackWarning, InvalidArgumentError, KernelNotFoundError
from phikernels.registry.entries import COMPOSITE, KernelKey
from phikernels.registry.tables import KEY_LISTENERS, registry
from phikernels.torch import internals
from phikernels.torch.aten import enabling, interception, keys, observation, operands, routes, schemas
from phikernels.torch.aten.device import decompositions, host, structure
from phikernels.torch.aten.device.blocks import DeviceMemory
from phikernels.torch.aten.inference import spec_of
from phikernels.torch.aten.operands import Declined
from phikernels.torch.aten.schemas import Named, Operator

# torch's own kernel for the first keeps its second result on the host, as it must. `manners` has the others.
LEFT_OUT = ("_pack_padded_sequence", "_thnn_fused_lstm_cell", "_thnn_fused_gru_cell")


class Server:
    """The kernels that torch's dispatcher has for the device."""

    def __init__(self, memory: DeviceMemory) -> None:
        self.memory, self.library = memory, torch.library.Library("aten", "IMPL")
        self.others = torch.library.Library("_", "IMPL")
        self._composites: set[str] = set()

    def register(self) -> None:
        own = structure.kernels(self.memory)
        for name, overload in schemas.overloads().items():
            operator = schemas.operator_for(overload)
            is_left = operator.is_composite or operator.is_structural or operator.base in LEFT_OUT
            kernel = own.get(name.removeprefix("aten."))
            if kernel or not is_left:
                self.library.impl(overload, kernel or self._kernel_for(operator), keys.DEVICE)
        self.others.fallback(self._serve_other, keys.DEVICE)
        with registry.lock:
            self.served()
            KEY_LISTENERS.append(self._take_composite)
            for key in list(registry.kernel_stacks):
                self._take_composite(key)

    def _kernel_for(self, operator: Operator) -> Callable[..., Any]:
        @internals.never_compiled
        def kernel(*args: Any, **kwargs: Any) -> Any:
            return observation.as_the_caller(self._serve, operator, operator.bind(args, kwargs))

        return kernel

    def _serve_other(self, overload: internals.Overload, /, *args: Any, **kwargs: Any) -> Any:
        """Serve another library's operator, which has a kernel for the CPU."""
        return self._kernel_for(schemas.operator_for(overload))(*args, **kwargs)

    def served(self) -> set[str]:
        """Name the ops that have a kernel on the device."""
        return self._served(registry.revision, settings.current().backends)

    @cache(16)
    def _served(self, revision: int, chosen: tuple[str, ...] | None) -> set[str]:
        own = [each.name for each in list(registry.backends.values()) if self._is_here(each.name)]
        return routes.served_ops(revision, (*(chosen or own), COMPOSITE.name), ("*",), ())

    def _is_here(self, backend: str) -> bool:
        place = registry.backends[backend].place if backend in registry.backends else ""
        return place.lower().partition(":")[0] in (self.memory.kind.name, *self.memory.kind.aliases)

    def _take_composite(self, key: KernelKey) -> None:
        """torch would take a composite operator apart before it reached the device, and so its kernel."""
        if key.op in schemas.overloads() and key.op not in self._composites and self._is_here(key.backend):
            operator = schemas.operator_for(schemas.overloads()[key.op])
            if operator.is_composite and not operator.is_structural:
                self._composites.add(key.op)
                for each in (keys.DEVICE, keys.DEVICE_AUTOGRAD):
                    self.library.impl(operator.overload, self._composite_kernel_for(operator), each)

    def _composite_kernel_for(self, operator: Operator) -> Callable[..., Any]:
        parts = internals.kernel_of(operator.overload, "CompositeImplicitAutograd")

        @internals.never_compiled
        def kernel(*args: Any, **kwargs: Any) -> Any:
            named = operator.bind(args, kwargs)
            if not interception.is_tracked(operator, named) and not internals.watchers()[0]:
                with contextlib.suppress(Declined), keys.plainly():
                    self._check_devices(operator, named)
                    return observation.as_the_caller(self._by_kernel, operator, named)
            return operator.call(named, parts)

        return kernel

    def _serve(self, operator: Operator, named: Named) -> Any:
        with keys.plainly():
            self._check_devices(operator, named)
            reason = None
            try:
                returned = self._by_kernel(operator, named)
            except Declined as refusal:
                reason = str(refusal)
            # Outside the handler, so that an error does not come with the refusal as its cause.
            if reason is not None:
                returned = self._without_kernel(operator, named, reason)
        routes.count_writes(operator, named)
        return returned

    def _check_devices(self, operator: Operator, named: Named) -> None:
        """As on a GPU, the host may supply single numbers, indices and lengths, but no other tensor."""
        structure.check_device(self.memory, named.get("device"))
        for each in operator.inputs:
            for tensor in operator.tensors(named, [each.name]):
                is_small = not tensor.dim() or each.name == "scalars" or not tensor.numel()
                is_index = operands.SELECTORS.search(each.name) and not tensor.is_floating_point()
                is_allowed = tensor.is_cpu and not each.is_written and (is_small or is_index)
                if tensor.device != self.memory.device and not is_allowed:
                    raise DeviceMismatch(
                        f"{operator.name}: expected all tensors to be on the same device, {self.memory.device}, "
                        f"but {each.name} is on {tensor.device}"
                    )

    def _by_kernel(self, operator: Operator, named: Named) -> Any:
        served, memory = self.served(), self.memory
        if not served:
            raise Declined("the backend has no kernel for it")
        options = settings.changed(enabling.options_of_torch(), fallback="error")
        route = routes.find(operator, named, served, memory, options)
        if not decompositions.is_rehearsal():
            return operator.pack(routes.run(route, memory), named)
        if any(None in spec.shape for each in route.specs for spec in lists.members(each)):
            raise Declined
        for destination, specs in zip(route.destinations or (), route.specs, strict=False):
            for pair in zip(lists.members(specs), lists.members(destination), strict=True):
                routes.room_for(*pair, memory.device)
        return operator.pack([lists.mapped(memory.empty, each) for each in route.specs], named)

    def _without_kernel(self, operator: Operator, named: Named, reason: str) -> Any:
        memory, options = self.memory, settings.current()
        if operator.is_factory:
            return self._make(operator, named)
        if self.served():
            with contextlib.suppress(Declined):
                return decompositions.run(operator, named, memory.device, options)
        decompositions.refuse_rehearsal()
        if options.fallback == "error":
            raise KernelNotFoundError(
                f"{operator.name} cannot run on {memory.place}: {reason}, and fallback is off. "
                f"Register a kernel for {(operator.functional or operator).name}, or use options(fallback='allow')."
            )
        if options.fallback == "warn":
            message = f"{operator.name} runs on the host, and not on {memory.place}: {reason}"
            warn_once((operator.name, memory.place), FallbackWarning(message))
        return observation.in_torch(operator, named, memory, lambda: host.run(operator, named, memory))

    def _make(self, operator: Operator, named: Named) -> Any:
        """The host computes a factory's values, with the CPU's random numbers. That is no fallback."""
        memory, target = self.memory, named.get("self")
        if operator.is_random:
            decompositions.refuse_rehearsal()
        if not isinstance(target, torch.Tensor) or memory.block(target).array is None or 0 in target.stride():
            return target if target is not None and decompositions.is_rehearsal() else host.run(operator, named, memory)
        if isinstance(value := named.get("value"), torch.Tensor):
            return target.copy_(value) if not value.dim() else host.run(operator, named, memory)
        # The values that are on the device need not come here only to be overwritten.
        return target.copy_(operator.call(named | {"self": spec_of(target).empty("cpu")}))


class DeviceMismatch(InvalidArgumentError, RuntimeError):
    """Also a RuntimeError, which is what torch raises for tensors on two devices."""
