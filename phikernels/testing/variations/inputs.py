"""Tells a call's values from its indices, and changes either without changing a size."""

import enum
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from phikernels.core import lists
from phikernels.core.layouts import SPARSE, Layout
from phikernels.registry.links import Role, link_of
from phikernels.tensors.base import Tensor
from phikernels.tensors.comparison import is_inexact
from phikernels.tensors.construction import ragged
from phikernels.tensors.rulebooks import Rulebook
from phikernels.testing.backward import forwards_of
from phikernels.testing.calls import Invocation
from phikernels.testing.cases import Case
from phikernels.testing.variations import patterns, values
from phikernels.testing.variations.patterns import Pattern
from phikernels.testing.variations.values import Rng, Style

# Stands, among the names of a case's inputs, for the gradients of its outputs. No argument can have this name.
UPSTREAM = "the upstream gradient"
# An op may state a wider range than this only to say that any integer of some width will do.
WIDEST_RANGE = 2**31


class Content(enum.Enum):
    VALUES = enum.auto()
    # Integers whose range the op states.
    INDEX = enum.auto()
    # Integers that rise from 0 to one of the call's sizes, as the row pointers of a matrix do.
    OFFSETS = enum.auto()
    # Integers of which nothing is known, so that only what the sample shows is safe.
    UNKNOWN = enum.auto()


def content_of(call: Invocation, name: str, value: Tensor) -> Content:
    analysis, data = call.analysis, value.data
    if is_inexact(value.dtype) or value.dtype == bool or value._structure:
        return Content.VALUES
    if name not in analysis.ranges and value.meta == analysis.key:
        return Content.VALUES
    valid = analysis.ranges.get(name)
    if data.ndim == 1 and len(data) > 1 and data[0] == 0 and patterns.is_sorted(data):
        extents = {extent for each in call.labelled.values() if each is not value for extent in each.meta.values.shape}
        if data[-1] in extents and (valid is None or valid.stop == data[-1] + 1):
            return Content.OFFSETS
    return Content.INDEX if valid is not None and valid.stop - valid.start <= WIDEST_RANGE else Content.UNKNOWN


def free_inputs(case: Case) -> list[str]:
    """Name the inputs that may change by themselves. What a gradient op gets from its forward op must stay together."""
    names = [name for name, _, value in case.call.arguments() if not isinstance(value, Rulebook) and value.data.size]
    for forward in forwards_of(case.op) if case.op.samples is None else ():
        sources = dict(zip(case.op.inputs, link_of(forward).sources, strict=True))
        names = [name for name in names if sources[name].role is Role.GRADIENT]
    return [*dict.fromkeys(names), *[UPSTREAM] * bool(case.upstream)]


def holders_of_values(case: Case) -> list[str]:
    call = case.call
    holders = {name for name, _, value in call.arguments() if content_of(call, name, value) is Content.VALUES}
    return [name for name in free_inputs(case) if name in holders or name == UPSTREAM]


def holders_of_indices(case: Case) -> list[str]:
    call = case.call
    arguments = ((name, value) for name, _, value in call.arguments())
    holders = {name for name, x in arguments if x._structure or content_of(call, name, x) is not Content.VALUES}
    return [name for name in free_inputs(case) if name in holders]


def with_values(case: Case, names: Collection[str], rng: Rng, style: Style | None = None) -> Case:
    """Draw the values of the named inputs again, by default like those that they have."""
    call = case.call

    def drawn(value: Tensor) -> Tensor:
        data = value.data
        return value.with_values(style.values(data, rng) if style else values.ordinary(data, data.shape, rng))

    def changed(name: str, label: str, value: Tensor) -> Tensor:
        return drawn(value) if name in names and content_of(call, name, value) is Content.VALUES else value

    varied = case.varied(call.mapped(changed))
    if UPSTREAM not in names:
        return varied
    return replace(varied, upstream={name: lists.mapped(drawn, each) for name, each in case.upstream.items()})


def with_pattern(case: Case, names: Collection[str], pattern: Pattern, rng: Rng) -> Case:
    """Rearrange the indices, offsets or sites of the named inputs."""
    call = case.call

    def changed(name: str, label: str, value: Tensor) -> Tensor:
        if name not in names:
            return value
        if value.layout in SPARSE:
            grid = value.shape[: value.meta.sparse_dims]
            return patterns.on_sites(patterns.arranged_sites(value, pattern), value.data, grid, value.layout)
        if value.layout is Layout.RAGGED:
            *outer, last = (level.numpy() for level in value.levels)
            return ragged(value.data, offsets=[*outer, patterns.arranged_offsets(last, pattern)])
        content = content_of(call, name, value)
        if content is Content.OFFSETS:
            return value.with_values(patterns.arranged_offsets(value.data, pattern))
        if content is Content.INDEX or (content is Content.UNKNOWN and _shows(value.data, pattern)):
            return value.with_values(patterns.arranged(value.data, pattern, rng))
        return value

    return case.varied(call.mapped(changed))


def _shows(sample: values.Array, pattern: Pattern) -> bool:
    """Say whether a sample shows that its op needs neither the order nor the distinctness that `pattern` removes."""
    repeats = pattern in (Pattern.HUB, Pattern.SKEWED)
    return not patterns.is_sorted(sample) and not (repeats and patterns.is_distinct(sample))


def with_one_element_of(case: Case, other: Case) -> Case:
    """Give the middle element of each input's values the value that it has in `other`, which has the same sizes."""
    call, sources = case.call, other.call.labelled

    def changed(name: str, label: str, value: Tensor) -> Tensor:
        if content_of(call, name, value) is not Content.VALUES or not value.data.size:
            return value
        data, middle = np.array(value.data, order="C"), value.data.size // 2
        data.flat[middle] = sources[label].data.flat[middle]
        return value.with_values(data)

    return case.varied(call.mapped(changed))
