"""Samples of message passing."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from phikernels.core.dtypes import DType, is_floating
from phikernels.opdefs.graph import MESSAGE_OPS, POOL_TYPES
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
    """Mark the samples to which finite differences do not apply.

    Under PHI's rule a repeated edge counts twice. And the gradient of a weighted MIN or MAX, whose own gradient is
    checked on these samples too, loses its winners as soon as `x` moves away from the saved result.
    """
    tensors = (graph.x, *weight, *graph.edges)
    counts_twice = graph.attrs.get("ties") == "all" and np.unique(graph.edges, axis=1).size < graph.edges.size
    if graph.attrs["pool_type"] in ("MIN", "MAX") and (counts_twice or weight):
        return Nondifferentiable(tensors, graph.attrs)
    return tensors, graph.attrs


def _tied_graphs(draws: Draws) -> Iterator[Graph]:
    """Draw graphs with ties at every node, under PHI's rule too, and one in which all the edges of a hub tie."""
    for pool_type in ("MIN", "MAX"):
        edges = np.tile(draws.distinct(30, (NODES, NODES)), 2).astype(draws.index_dtype())
        for ties in ("split", "all"):
            yield Graph(draws.tied(NODES, 70), edges, {"pool_type": pool_type, "ties": ties})
        hub = np.array([np.arange(LONG), np.zeros(LONG, int)])
        yield Graph(np.ones((LONG, 3), draws.dtype), hub, {"pool_type": pool_type, "out_size": 1})


def graph_send_recv(dtype: DType) -> Iterator[Sample]:
    draws = Draws(dtype)
    for pool_type in POOL_TYPES:
        yield from map(_sample, _graphs(draws, pool_type))
        # It shifts the turns of the two index widths.
        draws.index_dtype()
    yield from map(_sample, _tied_graphs(draws))
    if not is_floating(dtype):
        yield _sample(Graph(draws.near_limits(NODES, 8), draws.distinct(40, (NODES, NODES)), {"pool_type": "MEAN"}))


def graph_send_ue_recv(dtype: DType) -> Iterator[Sample]:
    draws = Draws(dtype)
    for pool_type in POOL_TYPES:
        for graph in _graphs(draws, pool_type):
            yield _sample(graph, draws.values(graph.edges.shape[1]))
        edges = draws.distinct(20, (NODES, NODES)).astype(draws.index_dtype())
        for x, weight, message_op in (
            (draws.values(NODES, 3, 17), draws.values(20, 3), "MUL"),
            (draws.values(NODES, 2, 33), draws.values(20, 2, 1), "MUL"),
            (draws.values(NODES, 5), draws.values(20, 5), "MUL"),
            (draws.tied(NODES, 2, 3), draws.tied(20, 1), "MUL"),
            (draws.values(NODES, 4, 2), draws.extreme(20, 4), "MUL"),
            (draws.values(NODES, 3, 3), draws.values(20, 1, 3), "MUL"),
            (draws.tied(NODES, 2, 70), draws.tied(20, 1, 70), "MUL"),
            (draws.values(NODES, 2, 3), draws.values(20, 2), "ADD"),
            (draws.tied(NODES, 2, 8), draws.tied(20, 1, 8), "ADD"),
            (draws.values(NODES, 5), draws.extreme(20, 5), "ADD"),
        ):
            yield _sample(Graph(x, edges, {"pool_type": pool_type, "message_op": message_op}), weight)
    for graph in _tied_graphs(draws):
        yield _sample(graph, np.full(graph.edges.shape[1], 2, dtype))


def _random_graph(draws: RandomDraws) -> Graph:
    x, out_size = draws.features(draws.size(9), *draws.row_shape()), draws.pick.choice([None, draws.size(9)])
    rows = len(x) if out_size is None else out_size
    edges = draws.rng.integers(0, [[len(x) or 1], [rows or 1]], (2, draws.size(40) if len(x) and rows else 0))
    attrs = {"pool_type": draws.pick.choice(POOL_TYPES), "out_size": out_size, "ties": draws.ties()}
    return Graph(x, edges, attrs)


def graph_send_recv_at_random(draws: RandomDraws) -> Sample:
    x, edges, attrs = _random_graph(draws)
    return (x, *(ends.astype(draws.index_dtype()) for ends in edges)), attrs


def graph_send_ue_recv_at_random(draws: RandomDraws) -> Sample:
    (x, src, dst), attrs = graph_send_recv_at_random(draws)
    row_shape = draws.pick.choice([(), x.shape[1:2], x.shape[1:], (1, *x.shape[2:])])
    weight = draws.values(len(src), *row_shape)
    return (x, weight, src, dst), {**attrs, "message_op": draws.pick.choice(MESSAGE_OPS)}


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
    yield f"SUM, {len(src):,} edges x 4 x 16 weights", ((x, draws.values(len(src), 1, 16), src, dst), {})
    x, src, dst = _large_graph(draws, scale, skewed=True)
    for pool_type in ("SUM", "MAX"):
        sample = (x, draws.values(len(src)), src, dst), {"pool_type": pool_type}
        yield f"{pool_type}, {len(src):,} skewed edges x 64", sample
