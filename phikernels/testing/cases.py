"""A case is one call of an op, with a gradient to send back through it. It comes from a sample or from a file."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from phikernels.core.devices import CPU
from phikernels.core.dtypes import DType
from phikernels.core.layouts import STRUCTURED, Layout, can_label, serving
from phikernels.dispatcher.analysis import analyse
from phikernels.dispatcher.arguments import bind
from phikernels.errors import InvalidArgumentError
from phikernels.registry.schema import Attrs, Op, Sample
from phikernels.tensors.base import Tensor
from phikernels.tensors.conversion import tensor


class Nondifferentiable(NamedTuple):
    """A sample whose gradient is a convention and not a derivative, so that finite differences do not apply."""

    tensors: Sequence[Any]
    attrs: Mapping[str, Any]


@dataclass(frozen=True)
class Case:
    op: Op
    # On the host.
    inputs: tuple[Tensor | None, ...]
    attrs: Attrs
    out_grad: Tensor | None = None
    differentiable: bool = False
    # Known results, by the name of an output of the op or of its gradient op. `reference` supplies the others.
    outputs: Mapping[str, Tensor | None] = field(default_factory=dict)
    gradients: Mapping[str, Tensor | None] = field(default_factory=dict)

    @property
    def key_tensor(self) -> Tensor:
        key = self.inputs[self.op.key_position]
        assert key is not None
        return key


def case_of(op: Op, sample: Sample) -> Case:
    tensors, attrs = sample
    inputs, given = bind(op, tensors, dict(attrs))
    on_host = tuple(value and value.to(CPU) for value in inputs)
    return Case(op, on_host, given, differentiable=not isinstance(sample, Nondifferentiable))


def sample_cases(op: Op, dtype: DType) -> Iterator[Case]:
    return (case_of(op, sample) for sample in op.sample_calls(dtype))


def labelled(value: Tensor, layout: Layout) -> Tensor:
    """`value` with `layout`, if that can name its axes."""
    fits = value.layout not in STRUCTURED and can_label(layout, value.ndim)
    return tensor(value, layout=layout) if fits else value


def labellings(case: Case, registered: Layout) -> Iterator[Case]:
    """The case, and then the case under each other label that might take it to a kernel registered for a layout.

    The label goes on the key argument, and on every argument like it.
    """
    yield case
    key = case.key_tensor
    for layout in Layout:
        if registered in serving(layout) and labelled(key, layout) is not key:
            inputs = tuple(labelled(each, layout) if each and each.meta == key.meta else each for each in case.inputs)
            if is_valid(case.op, inputs, case.attrs):
                yield replace(case, inputs=inputs)


def is_valid(op: Op, tensors: Sequence[Tensor | None], attrs: Attrs) -> bool:
    try:
        analyse(op, tensors, attrs)
    except InvalidArgumentError:
        return False
    return True
