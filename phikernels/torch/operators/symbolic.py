"""Runs an op's own inference on sizes that torch knows only as symbols."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_or_false, guard_or_true

from phikernels.core.devices import CPU
from phikernels.core.layouts import Layout
from phikernels.core.metas import Meta
from phikernels.dispatcher.analysis import analyse
from phikernels.registry.schema import Attrs, Metas, Op
from phikernels.tensors.base import Tensor
from phikernels.tensors.forms import form_of
from phikernels.torch import internals
from phikernels.torch.memory.crossing import phi_dtype
from phikernels.torch.memory.indexes import unwrap
from phikernels.torch.memory.operands import Operand, Structured, values_of
from phikernels.torch.modes import ORDINARY

# What a size that depends on the data is taken for: neither degenerate nor past any limit.
TYPICAL_SIZE = 2**14
# A size is compared with a number this large only to enforce a limit.
LEAST_LIMIT = 2**30
# What a real attribute is taken for if it is kept in a tensor, as a learning rate may be.
TYPICAL_REAL = 0.5
SYMBOLS = (torch.SymInt, torch.SymFloat, torch.Tensor)


def _arithmetic(apply: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    return (
        lambda self, other: as_extent(apply(self.size, as_size(other))),
        lambda self, other: as_extent(apply(as_size(other), self.size)),
    )


def _comparison(holds: Callable[[Any, Any], Any]) -> Any:
    def compare(self: "Extent", other: Any) -> Any:
        if not isinstance(other, int | Extent | torch.SymInt):
            return NotImplemented
        if isinstance(self.size, torch.Tensor):
            return bool(holds(self.size, as_size(other)))
        is_alike = not isinstance(other, int) or (holds in (operator.eq, operator.ne) and other > 1)
        presumed = holds(TYPICAL_SIZE, TYPICAL_SIZE if is_alike else other)
        if isinstance(other, int) and other >= LEAST_LIMIT and holds(_example(self.size), other) == presumed:
            # A guard would have an export ask for a `max` on every Dim.
            return presumed
        return (guard_or_true if presumed else guard_or_false)(holds(self.size, as_size(other)))

    return compare


class Extent:
    """A symbolic size that can always be compared.

    torch cannot say whether a size that depends on the data, such as a strided convolution's number of sites, is
    within a limit or equal to another. It is presumed to be: the op checks again when it runs.
    """

    def __init__(self, size: torch.SymInt | torch.Tensor) -> None:
        self.size = size

    __add__, __radd__ = _arithmetic(operator.add)
    __sub__, __rsub__ = _arithmetic(operator.sub)
    __mul__, __rmul__ = _arithmetic(operator.mul)
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv)
    __mod__, __rmod__ = _arithmetic(operator.mod)
    __pow__, __rpow__ = _arithmetic(operator.pow)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv)
    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)

    def __neg__(self) -> Any:
        return as_extent(-self.size)

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __index__(self) -> int:
        """Ties the compiled graph to the present value."""
        return int(self.size)

    def __hash__(self) -> int:
        return hash(int(self))

    def __repr__(self) -> str:
        return str(self.size)

    def __format__(self, specification: str) -> str:
        return repr(self)


def as_extent(size: Any) -> Any:
    """Under `torch.jit.trace` a size is a tensor."""
    return Extent(size) if isinstance(size, (torch.SymInt, torch.Tensor)) else size


def as_size(value: Any) -> Any:
    """Return an extent, or a sequence of them, as torch takes it."""
    if type(value) in (list, tuple):
        return type(value)(map(as_size, value))
    return value.size if isinstance(value, Extent) else value


def meta_of(operand: Operand | Meta) -> Any:
    """Return an operand's Meta, the list of its members' Metas, or None. A Meta may stand for an operand."""
    if type(operand) is list:
        return [meta_of(member) for member in operand]
    if isinstance(operand, Meta):
        return operand
    values = unwrap(values_of(operand))
    if values is None or isinstance(values, Tensor):
        return None if values is None else values.meta
    shape, dtype = tuple(values.shape), phi_dtype(values.dtype)
    if type(values) not in ORDINARY or internals.is_jit_tracing():
        shape = tuple(map(as_extent, shape))
    elif type(operand) is not Structured:
        return form_of(shape, dtype, Layout.DENSE, CPU, True).meta
    if type(operand) is not Structured:
        return Meta(shape, dtype)
    if operand.grid is None:
        return Meta(shape, dtype, Layout.RAGGED, sequences=[as_extent(each.shape[0] - 1) for each in operand.structure])
    layout = Layout.SPARSE_COO if len(operand.structure) == 1 else Layout.SPARSE_CSR
    return Meta((*map(as_extent, operand.grid), *shape[1:]), dtype, layout, nnz=shape[0], sparse_dims=len(operand.grid))


def canonical(op: Op, /, *metas: Any, **attrs: Any) -> Attrs:
    """Do as `op.canonical`, and keep a symbolic size such as `out_size` symbolic unless normalising changes it."""
    if not any(map(_has_symbols, attrs.values())):
        return op.canonical(metas, attrs)
    result = op.canonical(metas, {name: _example(value) for name, value in attrs.items()})
    return result | {name: _restored(value, result[name]) for name, value in attrs.items() if _has_symbols(value)}


def _has_symbols(value: Any) -> bool:
    return any(map(_has_symbols, value)) if type(value) in (list, tuple) else type(value) in SYMBOLS


def _example(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_example, value))
    if isinstance(value, torch.SymInt):
        return TYPICAL_SIZE if value.node.hint is None else int(value.node.hint)
    return TYPICAL_REAL if _is_read_from_a_tensor(value) else _specialized(value)


def _is_read_from_a_tensor(value: Any) -> bool:
    return isinstance(value, torch.SymFloat) and value.node.hint is None


def _restored(given: Any, normalized: Any) -> Any:
    """Put the symbols of `given` back where their examples came through unchanged."""
    if type(given) in (list, tuple) and type(normalized) in (list, tuple) and len(given) == len(normalized):
        return type(normalized)(map(_restored, given, normalized))
    if isinstance(given, (torch.SymInt, torch.Tensor)) and type(normalized) is int and normalized == _example(given):
        return Extent(given)
    if _is_read_from_a_tensor(given) and normalized == TYPICAL_REAL:
        return given
    _specialized(given)
    return normalized


def _specialized(value: Any) -> Any:
    """Return `value` without symbols. The compiled graph is then valid only for these numbers."""
    if type(value) in (list, tuple):
        return type(value)(map(_specialized, value))
    if isinstance(value, torch.SymFloat):
        return float(value)
    return int(value) if isinstance(value, (torch.SymInt, torch.Tensor)) else value


def infer(op: Op, operands: Sequence[Operand], attrs: Attrs) -> Metas:
    # Bounds concern the data, and a `range` would tie the graph to one size.
    # `canonical` applies the converters, which take no symbols.
    unconverted = dataclasses.replace(op.annotations, converters={})
    shapes_only = dataclasses.replace(
        op, bounds=None, annotations=unconverted, normalize=functools.partial(canonical, op)
    )
    analysis = analyse(shapes_only, [meta_of(operand) for operand in operands], attrs)
    named = zip(op.outputs, analysis.outputs, strict=True)
    return tuple(None if name in analysis.unneeded else meta for name, meta in named)
