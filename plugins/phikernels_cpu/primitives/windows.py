"""Builds rulebooks, once for each set of sites and geometry."""

from functools import partial

from phikernels import Context, Rulebook, Tensor
from phikernels_cpu.primitives import neighbours, tables
from phikernels_cpu.runtime.arrays import Array
from phikernels_cpu.runtime.pairs import Routes


def find(ctx: Context, x: Tensor) -> tuple[Routes, Rulebook]:
    """Fetch or build the rulebook of the sites of `x`, for the geometry of this call."""
    indices, geometry = x.indices, ctx.geometry
    search = partial(neighbours.submanifold if geometry.subm else neighbours.regular, ctx, indices.data, geometry)
    routes, new_sites = indices.cached((find, geometry), search, evictable=True)
    out_sites = indices if new_sites is None else new_sites
    return routes, Rulebook(indices, geometry, out_sites, partial(tables.to_table, routes))


def for_gradient(ctx: Context, x: Tensor, rulebook: Tensor | None, **outputs: Tensor) -> Routes:
    def from_table(table: Array) -> Routes:
        return tables.routes_of(table, ctx.geometry.volume, len(x.data), outputs["out_grad"].shape[0])

    return Rulebook.for_gradient(rulebook, partial(find, ctx, x), from_table, **outputs)
