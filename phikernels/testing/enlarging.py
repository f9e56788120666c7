"""Makes larger and rounder cases for a kernel that declines an op's samples.

Nothing here knows the op. Some extents of a sample are replaced by powers of two, equal extents by equal ones. The op
and the kernel are asked with Metas alone, and only a call that both accept is filled with values.
"""

import contextlib
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from phikernels.core import lists
from phikernels.core.devices import CPU
from phikernels.core.layouts import SPARSE, Layout
from phikernels.core.metas import Meta
from phikernels.registry.links import link_of
from phikernels.tensors.base import Tensor, assemble
from phikernels.tensors.comparison import is_inexact
from phikernels.tensors.construction import ragged
from phikernels.testing.backward import backward_call
from phikernels.testing.calls import Invocation, Target
from phikernels.testing.cases import Case

MAX_ELEMENTS = 2**24
ROWS = [4**power for power in range(2, 13)]
WIDTHS = [2**power for power in range(3, 13)]
# A smaller sample has too few values to fill a large tensor with variety.
MIN_ELEMENTS = 8

# Each extent that changes, and its new value.
Growth = Mapping[int, int]


def enlarged(cases: Sequence[Case], target: Target, *, is_backward: bool) -> Iterator[Case]:
    """Yield the smallest larger case that the kernel takes, if there is one, for each kind of case."""
    kinds: dict[str, Case] = {}
    for case in sorted(cases, key=lambda case: -case.size):
        if case.size >= MIN_ELEMENTS and case.is_finite:
            ranks = [(value.ndim, value.layout) for value in case.call.labelled.values()]
            settings = [value for value in case.attrs.values() if isinstance(value, str | bool)]
            kinds.setdefault(repr((ranks, settings)), case)
    for case in kinds.values():
        yield from itertools.islice(_accepted(case, target, is_backward), 1)


def _accepted(case: Case, target: Target, is_backward: bool) -> Iterator[Case]:
    for growth, with_attrs in itertools.product(_growths(case), (False, True) if case.attrs else (False,)):
        attrs = {name: _grown_attribute(value, growth) for name, value in case.attrs.items()}
        larger = replace(case, attrs=attrs if with_attrs else case.attrs)
        # Most of these calls make no sense, and the op or `supports` may say so with any error.
        with contextlib.suppress(Exception):
            if not _takes(_with_inputs(larger, _grown_meta, growth), target, is_backward):
                continue
            larger = _with_inputs(larger, _grown_tensor, growth)
            larger.call.validate()
            yield larger


def _with_inputs(case: Case, grow: Any, growth: Growth) -> Case:
    return replace(case, inputs=case.call.mapped(lambda name, label, value: grow(value, growth)).tensors)


def _takes(outline: Case, target: Target, is_backward: bool) -> bool:
    call: Invocation | None = outline.call
    if outline.size > MAX_ELEMENTS:
        return False
    if is_backward:
        outputs = dict(zip(outline.op.outputs, outline.call.analysis.outputs, strict=True))
        names = link_of(outline.op).differentiable
        upstream = {name: lists.mapped(lambda meta: meta.values, outputs[name]) for name in names}
        call = backward_call(replace(outline, upstream=upstream), outputs)
    return bool(call and call.decide(target).kernel)


def _growths(case: Case) -> list[Growth]:
    """List ways to grow the rows, the widths or both, those that give the smallest tensors first."""
    analysis = case.call.analysis
    metas = [meta for each in analysis.metas for meta in lists.members(each)] or [analysis.key]
    shapes = [meta.values.shape for meta in metas if meta.ndim and None not in meta.values.shape]
    firsts, lasts = {shape[0] for shape in shapes}, {shape[-1] for shape in shapes if len(shape) > 1}
    key_rows, inner = set(analysis.key.values.shape[:1]), {extent for shape in shapes for extent in shape[1:]}
    choices = itertools.product((key_rows, firsts), [None, *ROWS], (lasts, inner), [None, *WIDTHS])
    growths = {
        frozenset((_growing(rows, height) | _growing(widths, width)).items()) for rows, height, widths, width in choices
    }
    sized = (
        (max((math.prod(_grown_shape(shape, dict(each))) for shape in shapes), default=0), sorted(each))
        for each in growths
        if each and all(new >= old for old, new in each)
    )
    return [dict(pairs) for size, pairs in sorted(sized) if size <= MAX_ELEMENTS]


def _growing(extents: set[int], new: int | None) -> dict[int, int]:
    return dict.fromkeys(extents, new) if new else {}


def _grown_shape(shape: Sequence[int], growth: Growth) -> tuple[int, ...]:
    return tuple(growth.get(extent, extent) for extent in shape)


def _grown_attribute(value: Any, growth: Growth) -> Any:
    if isinstance(value, list | tuple):
        return tuple(_grown_attribute(each, growth) for each in value)
    # An integer that equals an extent may be that extent, unless it is as small as an axis.
    return growth.get(value, value) if type(value) is int and value > 1 else value


def _grown_meta(value: Tensor, growth: Growth) -> Meta:
    """Grow every axis but a sparse tensor's sites."""
    meta = value.meta
    shape = (*meta.shape[: meta.sparse_dims], *_grown_shape(meta.shape[meta.sparse_dims :], growth))
    return Meta(shape, meta.dtype, meta.layout, nnz=meta.nnz, sparse_dims=meta.sparse_dims, sequences=meta.sequences)


def _grown_tensor(value: Tensor, growth: Growth) -> Tensor:
    meta = _grown_meta(value, growth)
    if meta == value.meta:
        return value
    values = _filled(value.data, meta.values.shape)
    if value.layout in SPARSE:
        return value.with_values(values)
    if value.layout is Layout.RAGGED:
        *outer, last = (level.numpy() for level in value.levels)
        return ragged(values, offsets=[*outer, last * len(values) // value.shape[0]])
    return assemble(values, CPU, value.layout)


def _filled(values: NDArray[Any], shape: tuple[int, ...]) -> NDArray[Any]:
    """Draw floats from those of the sample. Repeat integers in place, so that a sorted index stays sorted."""
    if is_inexact(values.dtype):
        return np.asarray(np.random.default_rng(values.size).choice(np.ravel(values), shape))
    return values[np.ix_(*(np.arange(new) * old // new for old, new in zip(values.shape, shape, strict=True)))]
