"""Turns what a kernel returned into Tensors on the call's place, and holds it to the inferred metadata."""

from typing import Any

import numpy as np

from phikernels.errors import InvalidArgumentError, VerificationError
from phikernels.forms import Form
from phikernels.layouts import STRUCTURED, Layout, can_label
from phikernels.metas import Meta, fits
from phikernels.planning import Plan
from phikernels.tensors import Tensor, as_tensor, assemble, in_form, in_layout


def collect(plan: Plan, returned: Any) -> Any:
    """A Tensor for an op with one output, or else a tuple."""
    names, inferred = plan.analysis.op.outputs, plan.analysis.outputs
    if len(names) == 1:
        is_wrapped = isinstance(returned, tuple) and len(returned) == 1
        return _output(plan, names[0], returned[0] if is_wrapped else returned, inferred[0])
    if not isinstance(returned, tuple | list) or len(returned) != len(names):
        found = f"{len(returned)} outputs" if isinstance(returned, tuple | list) else type(returned).__name__
        raise _contradiction(plan, found, f"({', '.join(names)})")
    outputs = zip(names, returned, inferred, plan.simple_outputs, strict=True)
    return tuple([as_expected(value, form) or _output(plan, name, value, meta) for name, value, meta, form in outputs])


def as_expected(value: Any, form: Form | None) -> Tensor | None:
    """The short way, for a host array that has exactly the form that the plan foresaw."""
    if (
        form is not None
        and type(value) is np.ndarray
        and value.shape == form.meta.shape
        and value.dtype is form.meta.dtype
        and value.flags.carray
    ):
        return in_form(value, form)
    return None


def _output(plan: Plan, name: str, value: Any, inferred: Meta | None) -> Tensor | None:
    if value is None and inferred is None:
        return None
    if value is None or inferred is None or isinstance(value, tuple):
        raise _contradiction(plan, f"{type(value).__name__} for {name}", inferred)
    try:
        result = as_tensor(value, name)
    except InvalidArgumentError as error:
        raise _contradiction(plan, f"{type(value).__name__} for {name}", inferred) from error
    if result.layout is not inferred.layout:
        result = _in_inferred_layout(plan, result, inferred)
    if not fits(result.meta, inferred):
        raise _contradiction(plan, f"{result.meta} for {name}", inferred)
    return result if result.place == plan.decision.place else result.to(plan.decision.place)


def _in_inferred_layout(plan: Plan, result: Tensor, inferred: Meta) -> Tensor:
    """A kernel that was handed a transposed argument answers in the layout that it asked for."""
    if result.layout in STRUCTURED or not can_label(inferred.layout, result.ndim):
        return result
    if result.layout is Layout.DENSE:
        for transform in plan.decision.transforms:
            if transform.kind == "layout" and transform.source is inferred.layout:
                result = assemble(result.data, result.place, transform.target)
                break
    return in_layout(result, inferred.layout)


def _contradiction(plan: Plan, found: str, inferred: object) -> VerificationError:
    return VerificationError(f"the kernel {plan.kernel} returned {found}, but the op infers {inferred}")
