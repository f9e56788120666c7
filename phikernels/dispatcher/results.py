"""The last step of a call: turns what the kernel returned into Tensors, and checks them against the inferred Metas."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from phikernels.core import lists
from phikernels.core.devices import CPU
from phikernels.core.layouts import SPARSE, STRUCTURED, Layout, can_label
from phikernels.core.metas import Meta, fits
from phikernels.dispatcher import mutation, reordering
from phikernels.dispatcher.planning import Plan
from phikernels.errors import InvalidArgumentError, VerificationError
from phikernels.registry.places import kind_of
from phikernels.tensors.base import Tensor, as_expected, assemble, in_form, in_layout
from phikernels.tensors.conversion import converted
from phikernels.tensors.forms import Form
from phikernels.tensors.matrices import in_sparse_layout


def collect(plan: Plan, returned: Any, given: Sequence[Any], tensors: Sequence[Any]) -> Any:
    """Return the op's one output, or else a tuple. The caller passed `given`, and the kernel received `tensors`."""
    op, names = plan.analysis.op, plan.analysis.op.outputs
    if len(names) == 1:
        is_wrapped = isinstance(returned, tuple) and len(returned) == 1 and not op.annotations.list_outputs
        returned = returned if is_wrapped else (returned,)
    elif not isinstance(returned, (tuple, list)) or len(returned) != len(names):
        found = f"{len(returned)} outputs" if isinstance(returned, tuple | list) else type(returned).__name__
        raise _Run(plan, given, tensors).contradiction(found, f"({', '.join(names)})")
    outputs: list[Any] = []
    for at, name in enumerate(names):
        value, meta, form = returned[at], plan.analysis.outputs[at], plan.simple_outputs[at]
        if (value is None and meta is None) or name in plan.analysis.unneeded:
            outputs.append(None)
        elif (output := _as_it_is(plan, value, meta, form)) is not None:
            outputs.append(output)
        else:
            outputs.append(_Run(plan, given, tensors).output(name, value, meta))
    if op.mutates:
        _Run(plan, given, tensors).finish_writing(outputs)
    return outputs[0] if len(names) == 1 else tuple(outputs)


def _as_it_is(plan: Plan, value: Any, inferred: Any, form: Form | None) -> Tensor | None:
    """Return the Tensor of a result that is already in the inferred form and on the call's place, as most are."""
    if isinstance(value, Tensor):
        is_there = type(inferred) is Meta and value._form.place == plan.decision.place and not plan.decision.transforms
        return value if is_there and fits(value._form.meta, inferred) else None
    if form is None or form.place is CPU:
        return None if form is None else as_expected(value, form)
    kind, meta = kind_of(form.place), form.meta
    is_own = kind.device_of(value) == form.place.device and (value.shape, value.dtype) == (meta.shape, meta.dtype)
    return in_form(value, form) if is_own and kind.is_packed(value) else None


@dataclass(slots=True)
class _Run:
    """One run of a kernel."""

    plan: Plan
    given: Sequence[Any]
    tensors: Sequence[Any]

    def output(self, name: str, value: Any, inferred: Any) -> Any:
        if not isinstance(inferred, list):
            return self._member(name, None, value, inferred)
        if not isinstance(value, list | tuple) or len(value) != len(inferred):
            found = f"a list of {len(value)}" if isinstance(value, list | tuple) else type(value).__name__
            raise self.contradiction(f"{found} for {name}", f"a list of {len(inferred)}")
        return [self._member(name, at, *pair) for at, pair in enumerate(zip(value, inferred, strict=True))]

    def _member(self, name: str, at: int | None, value: Any, inferred: Meta | None) -> Tensor | None:
        op, decision, label = self.plan.analysis.op, self.plan.decision, name if at is None else f"{name}[{at}]"
        if value is None and inferred is None:
            return None
        if value is None or inferred is None or isinstance(value, tuple):
            raise self.contradiction(f"{type(value).__name__} for {label}", inferred)
        try:
            result = converted(value, label)
            if inferred.layout in STRUCTURED and not result._structure:
                result = self._in_structure(name, at, result, inferred)
        except InvalidArgumentError as error:
            raise self.contradiction(f"{type(value).__name__} for {label}", inferred) from error
        if decision.transforms:
            result = reordering.from_kernel(self.plan, label, result, self.given, self.tensors)
        if result.layout is not inferred.layout:
            result = self._in_inferred_layout(result, inferred)
        if name in op.mutates and result.dtype == self._argument(name, at).dtype:
            # The kernel may have asked for its argument in another dtype.
            result = result.astype(inferred.dtype)
        if not fits(result.meta, inferred):
            raise self.contradiction(f"{result.meta} for {label}", inferred)
        return result if result.place == decision.place or name in op.mutates else result.to(decision.place)

    def _argument(self, name: str, at: int | None) -> Tensor:
        value = self.tensors[self.plan.analysis.op.inputs.index(name)]
        argument: Tensor = value[at or 0] if isinstance(value, list) else value
        return argument

    def _in_structure(self, name: str, at: int | None, values: Tensor, inferred: Meta) -> Tensor:
        """Put bare values in the structure of the input that the op names for this output."""
        op = self.plan.analysis.op
        source = name if name in op.mutates else op.structure.get(name)
        if source is None or not (like := self._argument(source, at))._structure:
            return values
        if like.layout in SPARSE or len(inferred.sequences) in (0, len(like.levels)):
            return like.with_values(values)
        *levels, dropped = like.levels[: len(inferred.sequences) + 1]
        if values.shape[:1] != (dropped.shape[0] - 1,):
            return values
        return assemble(values.data, values.place, Layout.RAGGED, tuple(each.to(values.place) for each in levels))

    def _in_inferred_layout(self, result: Tensor, inferred: Meta) -> Tensor:
        """A kernel that was handed a converted argument answers in the layout that it asked for."""
        if result.layout in SPARSE and inferred.layout in SPARSE and result.meta.sparse_dims == 2:
            return in_sparse_layout(result, inferred.layout)
        if result.layout in STRUCTURED or not can_label(inferred.layout, result.ndim):
            return result
        if result.layout is Layout.DENSE:
            for transform in self.plan.decision.transforms:
                if transform.kind == "layout" and transform.source is inferred.layout:
                    result = assemble(result.data, result.place, transform.target)
                    break
        return in_layout(result, inferred.layout)

    def finish_writing(self, outputs: list[Any]) -> None:
        """Write each mutated argument back to the caller's memory, and make the caller's own tensor the output."""
        op = self.plan.analysis.op
        for name in op.mutates:
            position = op.inputs.index(name)
            targets, results = lists.members(self.given[position]), lists.members(self.tensors[position])
            if name in op.outputs and (returned := outputs[op.outputs.index(name)]) is not None:
                results, outputs[op.outputs.index(name)] = lists.members(returned), self.given[position]
            results = [_like(*pair) for pair in zip(results, targets, strict=False)]
            if [each.data.shape for each in targets] != [each.data.shape for each in results]:
                raise VerificationError(f"{op.name} writes {name} in place, so that output must have the same shape")
            for target, result in zip(targets, results, strict=True):
                mutation.write_back(target, result)

    def contradiction(self, found: str, inferred: object) -> VerificationError:
        return VerificationError(f"the kernel {self.plan.kernel} returned {found}, but the op infers {inferred}")


def _like(result: Tensor, target: Tensor) -> Tensor:
    return result if target.layout in STRUCTURED else in_layout(result, target.layout)
