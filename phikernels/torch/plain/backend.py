"""Offers the plain forms as a backend's kernels, so that the conformance kit can compare them with `reference`."""

from collections.abc import Callable
from typing import Any

from phikernels.core import lists
from phikernels.core.layouts import Layout
from phikernels.registration import register_backend, register_kernel
from phikernels.registry import listing
from phikernels.registry.entries import COMPOSITE, REFERENCE, Backend
from phikernels.registry.schema import Op
from phikernels.registry.tables import registry
from phikernels.tensors.base import Tensor
from phikernels.torch.grad import mutation
from phikernels.torch.memory.crossing import to_phi, to_torch
from phikernels.torch.memory.operands import Structured, for_kernel, values_of
from phikernels.torch.plain import forms

NAME = "plain"


def register_plain_backend() -> str:
    """Add a backend whose kernels are the plain forms, and return its name, for `phikernels.testing.checks`.

    It has a kernel for each layout and dtype of `reference`, or else of `composite`, and the lowest priority.
    """
    if NAME not in registry.backends:
        register_backend(Backend(NAME, place="cpu", priority=-1000))
    for op in list(forms.forms):
        if registry.ops.get(op.name) is op and not listing.kernels(op.name, NAME):
            kernel = _kernel_for(op)
            others = listing.kernels(op.name, REFERENCE) or listing.kernels(op.name, COMPOSITE.name)
            for key in dict.fromkeys(each.key for each in others):
                register_kernel(op.name, backend=NAME, layout=key.layout, dtypes=[key.dtype])(kernel)
    return NAME


def _kernel_for(op: Op) -> Callable[..., Any]:
    def kernel(ctx: Any, *tensors: Any, **attrs: Any) -> Any:
        given = dict(zip(op.inputs, tensors, strict=True))
        results = forms.compute(op, [lists.mapped(_operand, each) for each in tensors], attrs)
        named = dict(zip(mutation.result_names(op), results, strict=True))
        for name in op.mutates:
            for target, new in zip(lists.members(given[name]), lists.members(values_of(named[name])), strict=True):
                target.data[...] = to_phi(new, name).data
        outputs = [given[name] if name in op.mutates else lists.mapped(_tensor, named[name]) for name in op.outputs]
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    return kernel


def _operand(tensor: Tensor) -> Any:
    values, *structure = [to_torch(part).clone() for part in (tensor.values, *tensor._structure)]
    if not structure:
        return values
    grid = None if tensor.layout is Layout.RAGGED else tensor.shape[: tensor.meta.sparse_dims]
    return Structured(values, tuple(structure), grid)


def _tensor(result: Any) -> Any:
    return for_kernel("a result", result() if callable(result) else result)
