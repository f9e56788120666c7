"""Builds a case with other sizes. An input that only shrinks keeps its elements, and one that grows is drawn again."""

from dataclasses import dataclass, replace

import numpy as np

from phikernels.core.devices import CPU
from phikernels.core.layouts import SPARSE, Layout
from phikernels.tensors.base import Tensor, assemble
from phikernels.tensors.construction import ragged
from phikernels.testing.calls import Invocation
from phikernels.testing.cases import Case
from phikernels.testing.variations import patterns, values
from phikernels.testing.variations.inputs import Content, content_of
from phikernels.testing.variations.sizes import Part, Sizes, meta_with, outline, sizes_of, with_members
from phikernels.testing.variations.values import Array, Rng


def resized(case: Case, sizes: Sizes, *, from_end: bool = False) -> Case | None:
    """Return the case with these sizes, or None if the op refuses it. `from_end` keeps the last elements of an axis.

    Indices are first drawn freely. If the op refuses those, they are as sorted and as distinct as the case's own.
    """
    call = case.call
    if (metas := outline(call, sizes)) is None:
        return None
    for is_free in (True, False) if call.analysis.ranges else (False,):
        resizer = _Resizer(call, metas, sizes, from_end, is_free, np.random.default_rng([*map(abs, sizes.values())]))
        # There may be no such indices or sites, and `validate` may refuse them with any error.
        try:
            new = replace(with_members(call.mapped(resizer.tensor), sizes), attrs=metas.attrs)
            new.validate()
        except Exception:
            continue
        return case.varied(new)
    return None


@dataclass(frozen=True)
class _Resizer:
    call: Invocation
    metas: Invocation
    sizes: Sizes
    from_end: bool
    is_free: bool
    rng: Rng

    def tensor(self, name: str, label: str, value: Tensor) -> Tensor:
        meta = meta_with(label, value, self.sizes)
        data = self._data(name, value, meta.values.shape)
        if value._structure and (meta.shape[: meta.sparse_dims], meta.sequences, len(data)) == _frame(value):
            return value.with_values(data)
        if value.layout in SPARSE:
            grid = meta.shape[: meta.sparse_dims]
            return patterns.on_sites(patterns.sites_for(value, len(data), grid, self.from_end), data, grid, meta.layout)
        if value.layout is Layout.RAGGED:
            levels = zip(value.levels, meta.sequences, (*meta.sequences[1:], len(data)), strict=True)
            return ragged(data, offsets=[self._offsets(old.numpy(), *counts) for old, *counts in levels])
        return assemble(data, CPU, value.layout)

    def _offsets(self, old: Array, count: int, total: int) -> Array:
        return patterns.offsets_for(old, count, total, self.from_end)

    def _data(self, name: str, value: Tensor, shape: tuple[int, ...]) -> Array:
        data, content = value.data, content_of(self.call, name, value)
        grows = any(new > old for new, old in zip(shape, data.shape, strict=True))
        if content is Content.VALUES:
            return values.ordinary(data, shape, self.rng) if grows else patterns.cropped(data, shape, self.from_end)
        if content is Content.OFFSETS:
            return self._offsets(data, shape[0] - 1, self._successor(int(data[-1])))
        if content is Content.INDEX:
            valid = self.metas.analysis.ranges[name]
            grows |= len(valid) > len(self.call.analysis.ranges[name])
        else:
            valid = self._safe_range(data)
        if not grows:
            kept = np.asarray(np.clip(patterns.cropped(data, shape, self.from_end), valid.start, valid.stop - 1))
            if self.is_free or patterns.is_distinct(kept) or not patterns.is_distinct(data):
                return kept
        if self.is_free and content is Content.INDEX:
            return patterns.uniform(shape, valid, data.dtype, self.rng)
        return patterns.alike(data, shape, valid, self.rng)

    def _successor(self, extent: int) -> int:
        """Return the new size of the axes that had this one, which must all agree."""
        old = sizes_of(self.call)
        (new,) = {self.sizes[slot] for slot in old if slot.part is Part.AXIS and old[slot] == extent}
        return new

    def _safe_range(self, data: Array) -> range:
        """Integers with no stated range may index anything that is long enough, so they shrink with all of that."""
        if not data.size:
            return range(1)
        low, high = int(data.min()), int(data.max())
        limits = [self.sizes[slot] for slot, old in sizes_of(self.call).items() if self.sizes[slot] <= high < old]
        stop = min([high + 1, *limits])
        return range(min(low, stop - 1), stop)


def _frame(value: Tensor) -> tuple[tuple[int, ...], tuple[int, ...], int]:
    """Return the sizes on which a tensor's sites or offsets depend."""
    meta = value.meta
    return meta.shape[: meta.sparse_dims], meta.sequences, len(value.data)
