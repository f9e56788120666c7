"""Samples of message passing."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from phikernels.core.dtypes import DType
from phikernels.opdefs.graph import POOL_TYPES
from phikernels.registry.schema import Sample
from phikernels.testing.cases import Nondifferentiable
from phikernels.testing.samples.draws import LONG, WIDTHS, Array, Draws, RandomDraws, scaled

NODES = 9


class Graph(NamedTuple):
    x: Array
    edges: Array
    attrs: dict[str, Any]


def _graphs(draws: Draws, pool_type: str) -> Iterator[Graph]:
    def graph(x: Array, edges: Array, out_size: int | None = None) -> Graph:
        return Graph(x, edges.astype(draws.index_dtype()), {"pool_type": pool_type, "out_size": out_size})

    def some_edges(count: int, out_size: int = NODES) -> Array:
        return draws.distinct(count, (NODES, out_size))

    for width in WIDTHS[1:]:
        yield graph(draws.values(NODES, width), some_edges(24))
    yield graph(draws.values(NODES), some_edges(20, 14), 16)
    yield graph(draws.values(NODES, 2, 3), some_edges(12, 3), 3)
    by_destination = some_edges(20)
    yield graph(draws.values(NODES, 2, 1, 4), by_destination[:, np.argsort(by_destination[1])])
    yield graph(draws.one_signed(1 if pool_type == "MIN" else -1, NODES, 1), some_edges(12))
    yield graph(draws.tied(NODES, 3), np.tile(some_edges(15), 2))
    yield graph(draws.extreme(NODES, 8), some_edges(16))

    # One node receives from every other, and then one sends to every other.
    everyone, hub = draws.rng.permutation(LONG), np.ones(LONG, int)
    yield graph(draws.one_signed(1, LONG, 2), np.array([everyone, hub]), 3)
    yield graph(draws.values(2, 1), np.array([hub, everyone]), LONG)

    no_edges = np.zeros((2, 0), int)
    yield graph(draws.values(NODES, 3), no_edges, 4)
    yield graph(draws.values(0, 3), no_edges, 2)
    yield graph(draws.values(NODES, 3), no_edges, 0)
    yield graph(draws.values(NODES, 0), some_edges(5))


def _sample(graph: Graph, *weight: Array) -> Sample:
    """Under MIN and MAX each tied edge gets the whole gradient, even where only repetition or rounding ties them."""
    tensors = (graph.x, *weight, *graph.edges)
    repeats = np.unique(graph.edges, axis=1).size < graph.edges.size
    rounds = bool(weight) and graph.x.itemsize < 4
    if graph.attrs["pool_type"] in ("MIN", "MAX") and (repeats or rounds):
        return Nondifferentiable(tensors, graph.attrs)
    return tensors, graph.attrs


def graph_send_recv(dtype: DType) -> Iterator[Sample]:
    draws = Draws(dtype)
    for pool_type in POOL_TYPES:
        yield from map(_sample, _graphs(draws, pool_type))
        # It shifts the turns of the two index widths.
        draws.index_dtype()


def graph_send_ue_recv(dtype: DType) -> Iterator[Sample]:
    draws = Draws(dtype)
    for pool_type in POOL_TYPES:
        for graph in _graphs(draws, pool_type):
            yield _sample(graph, draws.values(graph.edges.shape[1]))
        edges = draws.distinct(20, (NODES, NODES)).astype(draws.index_dtype())
        for x, weight in (
            (draws.values(NODES, 3, 17), draws.values(20, 3)),
            (draws.values(NODES, 2, 33), draws.values(20, 2, 1)),
            (draws.values(NODES, 5), draws.values(20, 5)),
            (draws.tied(NODES, 2, 3), draws.tied(20, 1)),
            (draws.values(NODES, 4, 2), draws.extreme(20, 4)),
        ):
            yield _sample(Graph(x, edges, {"pool_type": pool_type}), weight)


def _random_graph(draws: RandomDraws) -> Graph:
    x, out_size = draws.features(draws.size(9), *draws.row_shape()), draws.pick.choice([None, draws.size(9)])
    rows = len(x) if out_size is None else out_size
    edges = draws.rng.integers(0, [[len(x) or 1], [rows or 1]], (2, draws.size(40) if len(x) and rows else 0))
    if draws.style == "smooth":
        # A repeated edge ties with itself.
        edges = np.unique(edges, axis=1)
    return Graph(x, edges, {"pool_type": draws.pick.choice(POOL_TYPES), "out_size": out_size})


def graph_send_recv_at_random(draws: RandomDraws) -> Sample:
    x, edges, attrs = _random_graph(draws)
    return (x, *(ends.astype(draws.index_dtype()) for ends in edges)), attrs


def graph_send_ue_recv_at_random(draws: RandomDraws) -> Sample:
    (x, src, dst), attrs = graph_send_recv_at_random(draws)
    return (x, draws.values(len(src), *x.shape[1 : draws.pick.randint(1, 2)]), src, dst), attrs


def _large_graph(draws: Draws, scale: float, *, skewed: bool = False) -> tuple[Array, Array, Array]:
    """Draw features and edges. In a skewed graph, a few nodes have most of the edges."""
    nodes = scaled(20_000, scale)
    src, dst = (
        draws.skewed(20 * nodes, nodes).reshape(2, -1) if skewed else draws.rng.integers(0, nodes, (2, 10 * nodes))
    )
    return draws.values(nodes, 4, 16), src, dst


def graph_send_recv_workloads(dtype: DType, scale: float = 1) -> Iterator[tuple[str, Sample]]:
    draws = Draws(dtype)
    for pool_type, skewed in (("SUM", False), ("MAX", False), ("MEAN", True)):
        x, src, dst = _large_graph(draws, scale, skewed=skewed)
        yield f"{pool_type}, {len(src):,} {'skewed ' * skewed}edges x 64", ((x, src, dst), {"pool_type": pool_type})


def graph_send_ue_recv_workloads(dtype: DType, scale: float = 1) -> Iterator[tuple[str, Sample]]:
    draws = Draws(dtype)
    x, src, dst = _large_graph(draws, scale)
    yield f"SUM, {len(src):,} edges x 4 heads x 16", ((x, draws.values(len(src), 4), src, dst), {})
    x, src, dst = _large_graph(draws, scale, skewed=True)
    for pool_type in ("SUM", "MAX"):
        sample = (x, draws.values(len(src)), src, dst), {"pool_type": pool_type}
        yield f"{pool_type}, {len(src):,} skewed edges x 64", sample
