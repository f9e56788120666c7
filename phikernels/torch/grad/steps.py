"""One call of an op as autograd holds it, and what is kept of its tensors for the backward pass."""

import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import torch

from phikernels.core.host import untouched_zeros
from phikernels.dispatcher.settings import Settings
from phikernels.gradients import GRADIENT, VALUES, Keep
from phikernels.registry.links import Source
from phikernels.registry.schema import Attrs, Op
from phikernels.torch.grad import mutation
from phikernels.torch.memory import crossing, kernel_calls
from phikernels.torch.memory.indexes import FrozenIndex
from phikernels.torch.memory.operands import Operand, Structured, map_values, values_of
from phikernels.torch.modes import RECORDED, is_traced

# Operands with None for each leaf, or None if each operand is one leaf.
Arrangement: TypeAlias = list[Operand] | None
# Runs a step through torch's dispatcher, below autograd.
Record: TypeAlias = Callable[["Step", Sequence[Operand]], list[Operand]]

# What is kept of an operand: it has the operand's arrangement, with SAVED or a Blank in place of a torch tensor.
Kept: TypeAlias = Any
# Stands for a tensor that torch has saved.
SAVED = object()


class Step:
    """One call of an op, without its tensors. Autograd gets those as a flat list of leaves."""

    inputs: Arrangement = None
    results: Arrangement = None
    # Known once the op has run, as its `canonical` attributes are: its inputs, with each index as the kernel read it.
    held: list[Operand] | None = None

    def __init__(
        self,
        record: Record,
        op: Op,
        attrs: Attrs,
        options: Settings | torch.Tensor,
        mode: int,
        origin: Op | None = None,
        sources: Sequence[Source] = (),
    ) -> None:
        self.record, self.op, self.mode = record, op, mode
        self.attrs = self.canonical = attrs
        # While a graph is traced, a tensor stands for the options under which its forward op will run.
        self.options, self.thread = options, threading.get_ident()
        # For a gradient op: the op that the user called, and what each input is to the forward op.
        self.origin, self.sources = origin, sources

    def run(self, operands: Sequence[Operand], mode: int) -> list[Operand]:
        """Run the op unseen by autograd, on copies of what it writes. Return an operand for each of `result_names`."""
        op, options = self.op, self.options
        if mode & RECORDED or type(options) is not Settings:
            return self.record(self, operands)
        copies = mutation.copied(op, operands) if op.mutates else operands
        results, self.canonical = kernel_calls.run(op, copies, self.attrs, options, self.held)
        return mutation.with_written(op, copies, results) if op.mutates else results


def arrangement_of(operands: Sequence[Operand]) -> Arrangement:
    return arranged(list(operands), itertools.repeat(None))


def arranged(arrangement: Arrangement, leaves: Iterable[Any], *, only_values: bool = False) -> list[Any]:
    """Put leaves in the places of an arrangement's. With `only_values`, drop those that belong to a structure."""
    if arrangement is None:
        return list(leaves)
    operands, remaining = [], iter(leaves)
    for operand in arrangement:
        if type(operand) is Structured:
            values, *structure = itertools.islice(remaining, 1 + len(operand.structure))
            operands.append(values if only_values else Structured(values, tuple(structure), operand.grid))
        else:
            inner = arranged(operand, remaining, only_values=only_values) if type(operand) is list else None
            operands.append(next(remaining) if inner is None else inner)
    return operands


def by_leaf(arrangement: Arrangement, values: Sequence[Any]) -> Sequence[Any]:
    """Return an entry for each leaf from one for each operand, with None for the leaves of a structure."""
    if arrangement is None:
        return values
    leaves: list[Any] = []
    for operand, each in zip(arrangement, values, strict=True):
        if type(operand) is list:
            leaves += by_leaf(operand, each if type(each) is list else [each] * len(operand))
        else:
            leaves += [each, *[None] * len(operand.structure)] if type(operand) is Structured else [each]
    return leaves


class Blank:
    """All of a torch tensor but its values."""

    __slots__ = ("device", "dtype", "shape")

    def __init__(self, tensor: torch.Tensor) -> None:
        self.shape, self.dtype, self.device = tensor.shape, tensor.dtype, tensor.device

    def zeros(self) -> torch.Tensor:
        """Return zeros. On the host they take no memory or time until they are read."""
        if self.device.type == "cpu" and self.dtype in crossing.TORCH_DTYPES and not is_traced(()):
            return torch.from_numpy(untouched_zeros(tuple(self.shape), crossing.phi_dtype(self.dtype)))
        return torch.zeros(self.shape, dtype=self.dtype, device=self.device)


class Unread(Blank):
    """The same for a tensor of which a kernel reads only the shape."""

    __slots__ = ()

    def zeros(self) -> torch.Tensor:
        # Clearing a device's memory would take a launch.
        is_host = self.device.type == "cpu"
        return super().zeros() if is_host else torch.empty(self.shape, dtype=self.dtype, device=self.device)


def set_aside(tensors: list[torch.Tensor], operand: Operand, keep: Keep) -> Kept:
    """Keep an operand for `BackwardPlan.kept`. The torch tensors whose values are kept move to `tensors`."""
    if type(operand) is Structured:
        values, structure = set_aside(tensors, operand.values, keep), []
        if keep is GRADIENT:
            return values
        for part in operand.structure:
            structure.append(part if type(part) is FrozenIndex else set_aside(tensors, part, VALUES))
        return Structured(values, tuple(structure), operand.grid)
    if type(operand) is list:
        return [set_aside(tensors, member, keep) for member in operand]
    if not isinstance(operand, torch.Tensor):
        return operand
    if keep is VALUES:
        tensors.append(operand)
        return SAVED
    return Blank(operand) if keep is GRADIENT else Unread(operand)


def restored(kept: Sequence[Kept], saved: Iterator[torch.Tensor]) -> list[Any]:
    """Put back the tensors that `set_aside` moved."""
    operands = []
    for each in kept:
        if type(each) is Structured:
            values, *structure = restored((each.values, *each.structure), saved)
            each = Structured(values, tuple(structure), each.grid)
        operands.append(next(saved) if each is SAVED else restored(each, saved) if type(each) is list else each)
    return operands


def zeros(blank: Kept) -> Any:
    """Make zeros of what `set_aside` kept, for `BackwardPlan.arguments`."""
    if type(blank) is list:
        return list(map(zeros, blank))
    if type(blank) is Structured:
        return Structured(zeros(blank.values), blank.structure, blank.grid)
    return blank.zeros() if isinstance(blank, Blank) else blank


def blanks_of(operand: Operand) -> Any:
    return map_values(Blank, values_of(operand))
