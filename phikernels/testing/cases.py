"""A case is one call of an op, with gradients to send back through it. It comes from a sample or from a file."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from phikernels.core.devices import CPU
from phikernels.core.dtypes import DType
from phikernels.core.layouts import STRUCTURED, Layout, can_label, serving
from phikernels.dispatcher.arguments import bind
from phikernels.registry.schema import Attrs, Op, Sample
from phikernels.tensors.base import Tensor
from phikernels.tensors.comparison import is_inexact
from phikernels.tensors.conversion import tensor
from phikernels.testing.calls import Invocation


class Nondifferentiable(NamedTuple):
    """A sample whose gradient is a convention and not a derivative, so that finite differences do not apply."""

    tensors: Sequence[Any]
    attrs: Mapping[str, Any]


@dataclass(frozen=True)
class Case:
    """Each input, result and gradient is a Tensor on the host, a list of them, or None."""

    op: Op
    inputs: tuple[Any, ...]
    attrs: Attrs
    # The gradient of each differentiable output, by the output's name.
    upstream: Mapping[str, Any] = field(default_factory=dict)
    differentiable: bool = False
    # Known results, by the name of an output of the op or of its gradient op. `reference` supplies the others.
    outputs: Mapping[str, Any] = field(default_factory=dict)
    gradients: Mapping[str, Any] = field(default_factory=dict)
    # Whether the kit made it from another case, so that nobody has seen to it that it is well conditioned.
    generated: bool = False
    # For a call of a gradient op that the kit derived: the case of the forward op.
    origin: "Case | None" = None
    # How many calls of a recorded program it stands for.
    calls: int | None = None

    @cached_property
    def call(self) -> Invocation:
        return Invocation(self.op, self.inputs, self.attrs)

    @cached_property
    def is_finite(self) -> bool:
        values = (each for each in self.call.labelled.values() if is_inexact(each.dtype))
        return all(np.isfinite(each.data).all() for each in values)

    @property
    def size(self) -> int:
        return self.call.size

    @property
    def root(self) -> "Case":
        """The case to vary. A gradient op's inputs must be what its forward op gave, so they are derived again."""
        return self.origin.root if self.origin else self

    def varied(self, call: Invocation) -> "Case":
        """Return a generated case of this call, which keeps the upstream gradients."""
        return Case(self.op, call.tensors, call.attrs, self.upstream, self.differentiable, generated=True)


def case_of(op: Op, sample: Sample) -> Case:
    tensors, attrs = sample
    call = Invocation(op, *bind(op, tensors, dict(attrs))).to(CPU)
    return Case(op, call.tensors, call.attrs, differentiable=not isinstance(sample, Nondifferentiable))


def sample_cases(op: Op, dtype: DType) -> Iterator[Case]:
    return (case_of(op, sample) for sample in op.sample_calls(dtype))


def labelled(value: Tensor, layout: Layout) -> Tensor:
    """Return `value` with `layout`, if that can name its axes."""
    fits = value.layout not in STRUCTURED and can_label(layout, value.ndim)
    return tensor(value, layout=layout) if fits else value


def labellings(case: Case, registered: Layout) -> Iterator[Case]:
    """Yield the case, and then the case under each other label that might take it to a kernel for `registered`."""
    yield case
    call = case.call
    key = call.analysis.key
    for layout in Layout:
        if registered in serving(layout) and layout is not key.layout and can_label(layout, key.ndim):
            # The label goes on the key argument and on those like it, or else on all that it fits.
            for is_like in (lambda each: each.meta == key, lambda each: each.layout is key.layout):
                relabelled = _relabelled(call, layout, is_like)
                if relabelled.is_valid():
                    yield replace(case, inputs=relabelled.tensors)
                    break


def _relabelled(call: Invocation, layout: Layout, is_wanted: Callable[[Tensor], bool]) -> Invocation:
    return call.mapped(lambda name, label, value: labelled(value, layout) if is_wanted(value) else value)
