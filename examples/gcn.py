"""Trains the two-layer graph convolutional network of Kipf and Welling on the Cora citation graph.

    python examples/gcn.py CORA.npz

The file holds `features` [nodes, words], `labels` as class numbers or one-hot rows, `edges` as [2, edges] or
[edges, 2], and the `train`, `val` and `test` splits as node numbers or masks. An edge joins its nodes both ways.
"""

import argparse
import statistics
import zipfile
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional

import phikernels.torch as pt


class Graph(NamedTuple):
    features: torch.Tensor
    labels: torch.Tensor
    edges: torch.Tensor
    train: torch.Tensor
    val: torch.Tensor
    test: torch.Tensor


def read_graph(path: str) -> Graph:
    with zipfile.ZipFile(path), np.load(path) as file:
        if missing := [name for name in Graph._fields if name not in file]:
            raise ValueError(f"it has no array named {missing[0]}, only {', '.join(file)}")
        arrays = {name: np.asarray(file[name]) for name in Graph._fields}
    for name, array in arrays.items():
        if array.dtype.kind not in "biuf" or not np.isfinite(array).all():
            raise ValueError(f"{name} must hold finite numbers")
    features, labels = arrays["features"], arrays["labels"]
    if features.ndim != 2 or labels.shape[:1] != features.shape[:1]:
        raise ValueError(f"features and labels must have a row for each node, got {features.shape} and {labels.shape}")
    nodes = len(features)
    labels = labels.reshape(nodes, -1)
    classes = labels.argmax(axis=1) if labels.shape[1] > 1 else labels[:, 0]
    splits = [split_nodes(name, arrays[name], nodes) for name in ("train", "val", "test")]
    integers = numbers_below("labels", classes, nodes), both_ways(arrays["edges"], nodes), *splits
    normalized = functional.normalize(torch.from_numpy(features.astype(np.float32, order="C")), p=1)
    return Graph(normalized, *map(torch.from_numpy, integers))


def numbers_below(name: str, array: np.ndarray, stop: int) -> np.ndarray:
    if len(wrong := array[~np.isin(array, np.arange(stop))]):
        raise ValueError(f"{name} must hold whole numbers from 0 to {stop - 1}, got {wrong[0]}")
    return array.astype(np.int64, order="C")


def both_ways(edges: np.ndarray, nodes: int) -> np.ndarray:
    """Return [2, edges], with the reverse of each edge added if it is absent."""
    if edges.ndim != 2 or 2 not in edges.shape:
        raise ValueError(f"edges must be [2, edges] or [edges, 2], got {list(edges.shape)}")
    edges = numbers_below("edges", edges if len(edges) == 2 else edges.T, nodes)
    has_reverse = np.isin(edges[1] * nodes + edges[0], edges[0] * nodes + edges[1])
    return np.concatenate([edges, edges[::-1, ~has_reverse]], axis=1)


def split_nodes(name: str, split: np.ndarray, nodes: int) -> np.ndarray:
    is_mask = split.size == nodes and np.isin(split, (0, 1)).all()
    members = np.flatnonzero(split) if is_mask else numbers_below(name, split.ravel(), nodes)
    if not len(members) and name != "val":
        raise ValueError(f"{name} holds no nodes")
    return members


def normalized_edges(edges: torch.Tensor, nodes: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Add a loop at every node, and weigh each edge by 1 / sqrt(degree of source * degree of target)."""
    edges = torch.cat([edges[:, edges[0] != edges[1]], torch.arange(nodes, device=edges.device).expand(2, -1)], dim=1)
    scale = torch.bincount(edges[1], minlength=nodes).rsqrt()
    return edges, scale[edges[0]] * scale[edges[1]]


class GCNConv(torch.nn.Module):
    """Has the parameters and the call of PyG's `GCNConv(..., normalize=False)`."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.lin = torch.nn.Linear(in_channels, out_channels, bias=False)
        self.bias = torch.nn.Parameter(torch.zeros(out_channels))
        torch.nn.init.xavier_uniform_(self.lin.weight)

    def forward(self, x: torch.Tensor, edges: Any, weights: torch.Tensor) -> torch.Tensor:
        """`edges` is a [2, edges] tensor, or a pair of frozen indexes."""
        out, _ = pt.graph_send_ue_recv(self.lin(x), weights, edges[0], edges[1])
        return out + self.bias


class GCN(torch.nn.Module):
    """Two convolutions. `conv(in_channels, out_channels)` makes each, so another library's layer can stand in."""

    def __init__(
        self, features: int, classes: int, hidden: int = 16, conv: Callable[[int, int], torch.nn.Module] = GCNConv
    ) -> None:
        super().__init__()
        self.first, self.second = conv(features, hidden), conv(hidden, classes)

    def forward(self, x: torch.Tensor, edges: Any, weights: torch.Tensor) -> torch.Tensor:
        hidden = functional.dropout(self.first(x, edges, weights).relu(), 0.5, self.training)
        return self.second(hidden, edges, weights)


def train(graph: Graph, seed: int, epochs: int = 200) -> float:
    """Train with the paper's settings, and return the accuracy on the test nodes."""
    torch.manual_seed(seed)
    nodes, words = graph.features.shape
    edges, weights = normalized_edges(graph.edges, nodes)
    # The graph never changes, so its edges are sorted once and not looked at again.
    frozen = pt.freeze(edges[0]), pt.freeze(edges[1])
    model = GCN(words, int(graph.labels.max()) + 1)
    groups: list[dict[str, Any]] = [
        {"params": model.first.parameters(), "weight_decay": 5e-4},
        {"params": model.second.parameters()},
    ]
    optimizer = torch.optim.Adam(groups, lr=0.01)
    present, dropped = graph.features.nonzero(as_tuple=True), graph.features.clone()

    for _ in range(epochs):
        # Dropout on the input, drawn only for the one word in a hundred that is present.
        dropped[present] = functional.dropout(graph.features[present], 0.5)
        optimizer.zero_grad()
        scores = model(dropped, frozen, weights)
        functional.cross_entropy(scores[graph.train], graph.labels[graph.train]).backward()
        optimizer.step()

    with torch.no_grad():
        predicted = model.eval()(graph.features, frozen, weights).argmax(dim=1)
    return (predicted == graph.labels)[graph.test].float().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("graph", metavar="CORA.npz")
    parser.add_argument("--seed", type=int, default=0, help="the first seed (default 0)")
    parser.add_argument("--runs", type=int, default=1, help="report the mean over this many seeds (default 1)")
    arguments = parser.parse_args()
    if arguments.runs < 1:
        parser.error(f"--runs must be at least 1, got {arguments.runs}")
    try:
        graph = read_graph(arguments.graph)
    except (OSError, EOFError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        parser.error(f"cannot read a graph from {arguments.graph}: {error}")
    accuracies = [train(graph, arguments.seed + run) for run in range(arguments.runs)]
    if arguments.runs > 1:
        print("by seed:", *(f"{accuracy:.3f}" for accuracy in accuracies))
    print(f"test accuracy {statistics.mean(accuracies):.3f}")


if __name__ == "__main__":
    main()
