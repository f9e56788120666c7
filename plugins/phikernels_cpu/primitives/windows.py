"""Builds rulebooks, once for each set of sites and geometry."""

from phikernels import Context, Geometry, Rulebook, Tensor
from phikernels_cpu.primitives import neighbours, tables
from phikernels_cpu.runtime.arrays import Array
from phikernels_cpu.runtime.pairs import Routes


def find(ctx: Context, x: Tensor) -> tuple[Routes, Rulebook]:
    """Fetch or build the rulebook of the sites of `x`, for the geometry of this call."""
    indices, geometry = x.indices, ctx.geometry
    routes, new_sites = indices.cached((find, geometry), lambda: _build(ctx, indices.data, geometry), evictable=True)
    return routes, Rulebook(
        indices, geometry, indices if new_sites is None else new_sites, lambda: tables.to_table(routes)
    )


def _build(ctx: Context, indices: Array, geometry: Geometry) -> tuple[Routes, Tensor | None]:
    if geometry.subm:
        return neighbours.submanifold(ctx, indices, geometry), None
    return neighbours.regular(ctx, indices, geometry)


def for_gradient(ctx: Context, x: Tensor, rulebook: Tensor | None, **outputs: Tensor) -> Routes:
    def from_table(table: Array) -> Routes:
        return tables.routes_of(table, ctx.geometry.volume, len(x.data), outputs["out_grad"].shape[0])

    return Rulebook.for_gradient(rulebook, lambda: find(ctx, x), from_table, **outputs)
