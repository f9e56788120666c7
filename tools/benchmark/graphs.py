"""Graph send/recv. Backward is cold: it starts from the raw edges, so peers that hold a prebuilt transpose sit out."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tools.benchmark.frameworks import paddle_runs, to_paddle, to_torch, torch_runs
from tools.benchmark.inputs import Inputs, normal
from tools.benchmark.races import OURS, Array, Entrant, Race, Run, Runs, our_runs


@dataclass(frozen=True)
class Graph:
    inputs: Inputs
    x: Array
    grad: Array
    sources: Array
    targets: Array
    # "sum", "mean" or "max".
    reduce: str

    def in_torch(self) -> tuple[Any, ...]:
        place = self.inputs.place
        return to_torch(self.x, place, leaf=True), *(
            to_torch(a, place) for a in (self.grad, self.sources, self.targets)
        )

    def rows(self) -> tuple[Any, Any]:
        """The offsets and columns of the adjacency matrix, as int32 torch tensors."""
        offsets = np.concatenate([[0], np.cumsum(np.bincount(self.targets, minlength=len(self.x)))])
        columns = self.sources[np.lexsort((self.sources, self.targets))]
        return to_torch(offsets.astype(np.int32), self.inputs.place), to_torch(
            columns.astype(np.int32), self.inputs.place
        )


def _ours(graph: Graph) -> Runs:
    x, grad, sources, targets = map(graph.inputs.tensor, (graph.x, graph.grad, graph.sources, graph.targets))
    raw, frozen = (x, sources, targets), (x, sources.freeze(), targets.freeze())
    runs = our_runs("graph_send_recv", lambda: raw, raw, grad, pool_type=graph.reduce)
    return runs | {"warm": our_runs("graph_send_recv", lambda: raw, frozen, grad, pool_type=graph.reduce)["warm"]}


def _torch_scatter(graph: Graph) -> Runs:
    x, grad, sources, targets = graph.in_torch()

    def forward() -> Any:
        out, messages = x.new_zeros(x.shape), x.index_select(0, sources)
        if graph.reduce == "sum":
            return out.index_add_(0, targets, messages)
        reduce = "amax" if graph.reduce == "max" else graph.reduce
        return out.scatter_reduce_(0, targets[:, None].expand_as(messages), messages, reduce, include_self=False)

    return torch_runs(forward, [x], grad, ["cold"])


def _pyg(graph: Graph) -> Runs:
    import torch
    from torch_geometric.nn import SimpleConv

    x, grad, *ends = graph.in_torch()
    return torch_runs(functools.partial(SimpleConv(aggr=graph.reduce), x, torch.stack(ends)), [x], grad, ["cold"])


def _paddle(graph: Graph) -> Runs:
    from paddle.geometric import send_u_recv

    x, sources, targets = to_paddle(graph.x, leaf=True), to_paddle(graph.sources), to_paddle(graph.targets)
    return paddle_runs(lambda: send_u_recv(x, sources, targets, graph.reduce), x, graph.grad, ["cold"])


def _scipy(graph: Graph) -> Runs:
    from scipy.sparse import coo_array

    nodes = len(graph.x)

    def matrix() -> Any:
        weights = np.ones(len(graph.sources), graph.x.dtype)
        if graph.reduce == "mean":
            weights /= np.bincount(graph.targets)[graph.targets]
        return coo_array((weights, (graph.targets, graph.sources)), (nodes, nodes))

    compressed = matrix().tocsr()
    return {
        "cold": Run(lambda: matrix() @ graph.x),
        "warm": Run(lambda: compressed @ graph.x),
        "backward": Run(lambda: matrix().T @ graph.grad),
    }


def _torch_csr(graph: Graph) -> Runs:
    """On a GPU this is cuSPARSE, which only sums."""
    import torch

    x, (offsets, columns) = to_torch(graph.x, graph.inputs.place), graph.rows()
    matrix = torch.sparse_csr_tensor(offsets, columns, x.new_ones(len(columns)), (len(x), len(x)))
    reduce = [] if x.is_cuda else ["amax" if graph.reduce == "max" else graph.reduce]
    return {"warm": Run(lambda: torch.sparse.mm(matrix, x, *reduce))}


def _embedding_bag(graph: Graph) -> Runs:
    from torch.nn.functional import embedding_bag

    x, (offsets, columns) = to_torch(graph.x, graph.inputs.place), graph.rows()
    return {"warm": Run(lambda: embedding_bag(columns, x, offsets, mode=graph.reduce, include_last_offset=True))}


def race(
    title: str,
    inputs: Inputs,
    targets: dict[str, float],
    *,
    reduce: str,
    width: int = 64,
    dtype: str = "float32",
    edges: Callable[[float], tuple[Array, Array]] | None = None,
) -> Race:
    sources, destinations = edges(inputs.scale) if edges else inputs.graph
    if reduce == "max":
        # Peers split the gradient of a tie, so repeated edges go.
        firsts = np.sort(np.unique(sources << 32 | destinations, return_index=True)[1])
        sources, destinations = sources[firsts], destinations[firsts]
    shape, on_cpu = (int(sources.max()) + 1, width), inputs.place == "cpu"
    graph = Graph(inputs, normal(shape, dtype), normal(shape, dtype, seed=2), sources, destinations, reduce)
    peers = [("torch scatter", "torch", _torch_scatter), ("PyG", "torch_geometric", _pyg)]
    peers += [("embedding_bag", "torch", _embedding_bag)]
    peers += [("torch CSR", "torch", _torch_csr)] if on_cpu or reduce == "sum" else []
    peers += [("Paddle", "paddle", _paddle)] if on_cpu else []
    peers += [("SciPy", "scipy", _scipy)] if on_cpu and reduce != "max" else []
    entrants = [Entrant(n, needs, functools.partial(f, graph)) for n, needs, f in [(OURS, OURS, _ours), *peers]]
    return Race(title, entrants, targets, traffic=2 * graph.x.nbytes + 4 * len(sources))
