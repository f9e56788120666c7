"""Serves one call from torch with a kernel of the registry, so that torch cannot tell it from its own."""

import fnmatch
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from phikernels.core import lists
from phikernels.core.caches import cache
from phikernels.core.devices import Place
from phikernels.core.layouts import Layout
from phikernels.dispatcher import calls
from phikernels.dispatcher.planning import Plan
from phikernels.dispatcher.settings import Settings
from phikernels.errors import BackendUnavailableError, InvalidArgumentError, KernelNotFoundError
from phikernels.registry import discovery
from phikernels.registry.entries import REFERENCE
from phikernels.registry.places import kind_of
from phikernels.registry.tables import registry
from phikernels.tensors.base import Tensor, in_form
from phikernels.tensors.forms import form_of
from phikernels.torch.aten import inference, operands
from phikernels.torch.aten.inference import Spec
from phikernels.torch.aten.operands import Declined
from phikernels.torch.aten.schemas import Named, Operator, operator_for, overloads_by_base
from phikernels.torch.memory.crossing import phi_dtype


class Memory(Protocol):
    """How the values of torch's tensors on one device reach a kernel, and come back."""

    device: torch.device
    place: Place

    def read(self, tensor: torch.Tensor) -> Tensor:
        """Return the values, in the tensor's own memory if that is possible."""

    def write(self, tensor: torch.Tensor, values: Tensor) -> None:
        """Give a tensor these values, whose memory it may keep."""


class Route(NamedTuple):
    """A call as its kernel gets it."""

    operator: Operator
    named: Named
    plan: Plan
    # For each result: a Spec, a list of them, or None.
    specs: list[Any]
    # The arguments of an in-place or `out=` call that take the results of its functional operator.
    destinations: list[Any] | None


@cache(64)
def served_ops(revision: int, backends: tuple[str, ...], wanted: tuple[str, ...], skipped: tuple[str, ...]) -> set[str]:
    """Name the ATen ops for which these backends have a kernel, and which match a glob `wanted` and none `skipped`."""
    for backend in backends:
        discovery.find_backend(backend)
    discovery.define_awaited(lambda key: key.backend in backends and key.op.startswith("aten."))
    names = {key.op for key in list(registry.kernel_stacks) if key.backend in backends and key.backend != REFERENCE}
    return {name for name in names if name.startswith("aten.") and matches(name, wanted) and not matches(name, skipped)}


def matches(name: str, globs: Sequence[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, each) for each in globs)


def stand_ins(operator: Operator) -> Iterator[Operator]:
    """Yield the operators whose kernels can serve a call of this one."""
    yield operator
    if operator.functional:
        yield operator.functional


def callers_of(operator: Operator) -> set[Operator]:
    """Return the operators whose calls this one's kernel can serve."""
    relatives = (each for base in (operator.base, f"{operator.base}_") for each in overloads_by_base().get(base, ()))
    return {each for each in map(operator_for, relatives) if operator in stand_ins(each)}


def find(operator: Operator, named: Named, served: set[str], memory: Memory, settings: Settings) -> Route:
    """Choose a call's kernel among the ops that are `served`, without reading any data, or raise Declined."""
    reason = "the backend has no kernel for it"
    for each in stand_ins(operator):
        if each.name in served:
            try:
                return route_through(each, operator, named, memory, settings)
            except Declined as refusal:
                reason = str(refusal)
    raise Declined(reason)


def route_through(target: Operator, operator: Operator, named: Named, memory: Memory, settings: Settings) -> Route:
    given = {name: named[name] for name in target.names}
    specs = inference.expected(target, inference.outline(given))
    if isinstance(specs, str):
        raise Declined(f"torch's meta kernel refuses the call: {specs}")
    destinations = None if target is operator else [named[name] for name in operator.declared_writes]
    if destinations:
        _check_destinations(operator, destinations, specs)
    elif operator.writes:
        _check_writes(operator, named, specs)
    given = operands.prepared(target, given)

    def hollow(tensor: torch.Tensor) -> Tensor:
        return in_form(None, form_of(tuple(tensor.shape), phi_dtype(tensor.dtype), Layout.DENSE, memory.place, True))

    plan = _plan(target, given, [lists.mapped(hollow, given[each.name]) for each in target.inputs], memory, settings)
    converted = [name for name, wanted in plan.kernel.inputs.items() if wanted.dtype is not None]
    if plan.kernel.key.backend != REFERENCE and (mixed := operands.mixed_input(target, given, converted)):
        raise Declined(f"{mixed}, and the kernel names no dtype for it in `inputs`")
    # The plan holds for torch's default dtype of the time when it was made, and for the promoted operands.
    inferred = [(meta.shape, meta.dtype) for each in plan.analysis.outputs for meta in lists.members(each)]
    if inferred != [(spec.shape, phi_dtype(spec.dtype)) for each in specs for spec in lists.members(each)]:
        raise Declined("torch's result has another dtype than the kernel's would")
    return Route(target, given, plan, specs, destinations)


def _plan(operator: Operator, named: Named, tensors: list[Any], memory: Memory, settings: Settings) -> Plan:
    op = registry.ops.get(operator.name) or discovery.find_op(operator.name)
    try:
        attrs = operands.attributes(operator, named)
        if op.annotations.place_attribute:
            attrs[op.annotations.place_attribute] = memory.place
        return calls.plan_for(op, tensors, attrs, settings)
    except KernelNotFoundError as error:
        reasons = [line.split(None, 1) for line in str(error).splitlines() if line.startswith("  ")]
        raise Declined(" ".join(reasons[0]) if reasons else str(error)) from None
    except (InvalidArgumentError, BackendUnavailableError) as error:
        raise Declined(str(error)) from None


def _check_destinations(operator: Operator, destinations: list[Any], specs: list[Any]) -> None:
    """torch has its own rules for a destination that needs a cast or another size, or whose elements share memory."""
    can_resize = any(each.is_out for each in operator.inputs)
    for given, wanted in zip(destinations, specs, strict=True):
        if len(lists.members(given)) != len(lists.members(wanted)):
            raise Declined("its destinations do not match its results")
        for tensor, spec in zip(lists.members(given), lists.members(wanted), strict=True):
            fits = tensor.shape == spec.shape or (can_resize and not tensor.numel())
            if tensor.dtype != spec.dtype or not fits or _is_expanded(tensor):
                raise Declined("its destination differs from its result in shape or dtype, or is a broadcast view")
    if len(written := [each for given in destinations for each in lists.members(given)]) > 1:
        _check_apart(written, written)


def _check_writes(operator: Operator, named: Named, specs: list[Any]) -> None:
    written = operator.tensors(named, operator.writes)
    is_resized = any(
        name and named[name].shape != spec.shape for name, spec in zip(operator.returned, specs, strict=True)
    )
    if is_resized or any(map(_is_expanded, written)):
        raise Declined("it writes to a tensor of another size, or to a broadcast view")
    _check_apart(written, operator.tensors(named))


def _is_expanded(tensor: torch.Tensor) -> bool:
    return not tensor.is_contiguous() and 0 in tensor.stride()


def _check_apart(written: list[torch.Tensor], tensors: list[torch.Tensor]) -> None:
    """A kernel's arguments never overlap one that it writes."""
    spans: dict[int, list[tuple[int, int]]] = {}
    for each in tensors:
        spans.setdefault(id(each.untyped_storage()), []).append(_span(each))
    for each in written:
        start, end = _span(each)
        if sum(max(start, other[0]) < min(end, other[1]) for other in spans[id(each.untyped_storage())]) > 1:
            raise Declined("it writes to memory that another argument shares")


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    last = sum((extent - 1) * stride for extent, stride in zip(tensor.shape, tensor.stride(), strict=True))
    start = int(tensor.storage_offset()) * tensor.itemsize
    return start, start + (last + 1) * tensor.itemsize * bool(tensor.numel())


def arguments_of(route: Route, memory: Memory) -> tuple[Plan, list[Any]]:
    """Read the call's tensors, and return them with the plan for the forms that they turn out to have."""
    operator = route.operator
    tensors = [lists.mapped(memory.read, route.named[each.name]) for each in operator.inputs]
    forms = tuple([lists.mapped(lambda each: each._form, value) for value in tensors])
    if forms == route.plan.analysis.forms:
        return route.plan, tensors
    return _plan(operator, route.named, tensors, memory, route.plan.settings), tensors


def run(route: Route, memory: Memory) -> list[Any]:
    """Run the kernel, and return an entry for each result. That of a written argument is of no use."""
    operator, (plan, tensors) = route.operator, arguments_of(route, memory)
    outputs = calls.as_tuple(calls.run(plan, tensors))
    held = [each for value in tensors for each in lists.members(value)]
    for argument, value in zip(operator.inputs, tensors, strict=True):
        if argument.name in operator.writes:
            for pair in zip(lists.members(route.named[argument.name]), lists.members(value), strict=True):
                memory.write(*pair)

    def delivered(values: Tensor, spec: Spec, destination: torch.Tensor | None) -> torch.Tensor:
        # A kernel may return its argument, or one array twice.
        overlaps = kind_of(values.place).shares_memory
        if values.frozen or any(each.place == values.place and overlaps(each.data, values.data) for each in held):
            values = values._copied(values.dtype)
        held.append(values)
        tensor = room_for(spec._replace(shape=values.shape), destination, memory.device)
        memory.write(tensor, values)
        return tensor

    results: list[Any] = []
    for at, (result, values, spec) in enumerate(zip(operator.results, outputs, route.specs, strict=False)):
        destination = route.destinations[at] if route.destinations else None
        if values is None or operator.returned[at]:
            results.append(None)
        elif result.kind != "Tensor":
            results.append(values.numpy().item())
        elif result.is_list:
            results.append(list(map(delivered, values, spec, destination or [None] * len(spec))))
        else:
            results.append(delivered(values, spec, destination))
    return results


def room_for(spec: Spec, destination: torch.Tensor | None, device: torch.device) -> torch.Tensor:
    """Return the tensor that takes a result: a new one with torch's strides, or the caller's, resized if need be."""
    if destination is None:
        return spec.empty(device)
    if destination.shape != spec.shape:
        destination.resize_(spec.shape)
        if spec.strides:
            destination.as_strided_(spec.shape, spec.strides)
    return destination


def count_writes(operator: Operator, named: Named) -> None:
    """Tell autograd of the writes of the foreach operators, whose kernels are expected to do so themselves."""
    if operator.declared_writes and not operator.results:
        torch.autograd.graph.increment_version(operator.tensors(named, operator.declared_writes))
