"""Applies an edge's weights to the columns from `offset` on of one head."""

from typing import Any

from phikernels_cpu.runtime.weighting import Weighting
from phikernels_cpu.simd.compiler import inlined
from phikernels_cpu.simd.vectors import load, load_repeated, prefetch, prefetch_line


@inlined
def weighted(values: Any, weights: Weighting, edge: int, head: int, offset: int, columns: Any) -> Any:
    if weights.by_column:
        weight = load(weights.values, edge * weights.per_edge + offset, columns)
    else:
        weight = load_repeated(weights.values, edge * weights.per_edge + head, columns)
    return values + weight if weights.adds else values * weight


@inlined
def prefetch_weights(weights: Weighting, edge: int, offset: int, columns: Any) -> None:
    if weights.by_column:
        prefetch(weights.values, edge * weights.per_edge + offset, columns)
    else:
        prefetch_line(weights.values, edge * weights.per_edge)
