"""Calls from PyTorch that are so small that the time around the kernel counts. Each gets a new index, of a new size."""

import collections
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

import phikernels as phi
from tools.benchmark.frameworks import to_torch
from tools.benchmark.inputs import Inputs, normal
from tools.benchmark.races import OURS, Array, Entrant, Race, Run, Runs
from tools.benchmark.training import CLASSES, step_of

# One timed call goes through this many different indices or batches.
BATCHES = 20
MOLECULES, FEWEST_ATOMS, MOST_ATOMS, WIDTH = 128, 12, 35, 64


def _each(call: Callable[..., Any], batches: Sequence[Any]) -> Run:
    """Drop each result as a training loop would. Holding them all would time the mapping of new memory."""
    return Run(lambda: collections.deque(map(call, batches), maxlen=1).pop())


def _doubled(array: Array) -> Array:
    return 2 * array


def _our_op() -> Any:
    import phikernels.torch as bridge

    @phi.define_op("benchmark_double", grad="benchmark_double_grad")
    def double(x: phi.Meta) -> phi.Meta:
        return x

    @phi.define_op("benchmark_double_grad", outputs=("x_grad",))
    def double_grad(out_grad: phi.Meta) -> phi.Meta:
        return out_grad

    register = functools.partial(phi.register_kernel, backend="cpu", dtypes=["float32"])
    register("benchmark_double")(lambda ctx, x: _doubled(x.data))
    register("benchmark_double_grad")(lambda ctx, out_grad: _doubled(out_grad.data))
    return bridge.benchmark_double


def _custom_op() -> Any:
    import torch

    def body(x: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(_doubled(x.detach().numpy()))

    double, double_grad = (
        torch.library.custom_op(f"benchmark::{name}", body, mutates_args=()) for name in ("double", "double_grad")
    )
    double.register_autograd(lambda ctx, out_grad: double_grad(out_grad))
    return double


def _plugin_runs(define: Callable[[], Any]) -> Runs:
    import torch

    op, values = define(), normal((BATCHES, 8, 16), np.float32)
    plain, leaves = ([to_torch(each, "cpu", leaf) for each in values] for leaf in (False, True))
    return {"warm": _each(op, plain), "step": _each(lambda x: torch.autograd.grad(op(x), x, plain[0]), leaves)}


def plugin_op(title: str, inputs: Inputs, targets: dict[str, float]) -> Race:
    """Time the same NumPy body as a plugin's op and as a `custom_op`. A step includes the backward pass."""
    ways = {OURS: _our_op, "custom_op": _custom_op}
    entrants = [Entrant(name, "torch", functools.partial(_plugin_runs, define)) for name, define in ways.items()]
    return Race(title, entrants, targets, repeats=BATCHES)


def _scatter_of(entrant: str) -> Any:
    if entrant == OURS:
        from phikernels.torch import scatter

        return scatter
    if entrant == "PyG":
        from torch_geometric import utils

        return utils.scatter

    def with_scatter_add(x: Any, index: Any, *, dim: int, dim_size: int, reduce: str) -> Any:
        return x.new_zeros((dim_size, *x.shape[1:])).scatter_add(dim, index[:, None].expand_as(x), x)

    return with_scatter_add


def _scatter(shape: tuple[int, int], rows: int, entrant: str) -> Runs:
    """Vary both sizes by up to 40%. A pair of sizes comes again only after more calls than any cache has plans."""
    import torch

    scatter, random = _scatter_of(entrant), np.random.default_rng(0)
    lengths, counts = (np.unique(np.linspace(0.6 * usual, 1.4 * usual, 80).astype(int)) for usual in (shape[0], rows))
    sizes = itertools.cycle(random.permutation(list(itertools.product(lengths, counts))).tolist())
    x, grad = (to_torch(normal((each[-1], shape[1]), np.float32), "cpu") for each in (lengths, counts))
    indices = {count: to_torch(random.integers(0, count, lengths[-1]), "cpu") for count in counts.tolist()}

    def both_ways(_: int) -> Any:
        length, count = next(sizes)
        source = x[:length].requires_grad_()
        out = scatter(source, indices[count][:length].clone(), dim=0, dim_size=count, reduce="sum")
        return out, torch.autograd.grad(out, source, grad[:count])

    return {"step": _each(both_ways, range(BATCHES))}


def _batched_scatter(entrant: str) -> Runs:
    import torch

    x, index = to_torch(normal((256, 100, 16), np.float32), "cpu"), torch.arange(100) * 7 % 20
    scatter = torch.vmap(functools.partial(_scatter_of(entrant), index=index, dim=0, dim_size=20, reduce="sum"))
    return {"warm": Run(lambda: scatter(x))}


def batched_scatter(title: str, inputs: Inputs, targets: dict[str, float]) -> Race:
    names = (OURS, "scatter_add")
    return Race(title, [Entrant(name, "torch", functools.partial(_batched_scatter, name)) for name in names], targets)


def _against(peer: str, title: str, targets: dict[str, float], prepare: Callable[[str], Runs]) -> Race:
    needs = {OURS: "torch", peer: "torch_geometric" if peer == "PyG" else "torch"}
    entrants = [Entrant(name, needs[name], functools.partial(prepare, name)) for name in needs]
    return Race(title, entrants, targets, repeats=BATCHES, is_series=True)


def scatter_sum(
    title: str, inputs: Inputs, targets: dict[str, float], *, shape: tuple[int, int], rows: int, peer: str = "PyG"
) -> Race:
    return _against(peer, title, targets, functools.partial(_scatter, shape, rows))


def _molecules() -> Iterator[tuple[Any, ...]]:
    """Yield batches of chains with up to three rings: features, edges, their weights, and the molecule of each atom.

    Each is another stretch of one large set, so that, as in training, its numbers of atoms and edges are seldom ones
    that have been seen before.
    """
    from examples.gcn import normalized_edges

    random = np.random.default_rng(0)
    sizes = random.integers(FEWEST_ATOMS, MOST_ATOMS + 1, 100 * MOLECULES)
    owners, starts = np.repeat(np.arange(len(sizes)), sizes), np.append(0, np.cumsum(sizes))
    links = np.flatnonzero(owners[1:] == owners[:-1])
    rings = np.concatenate([starts[:-1][random.random(len(sizes)) < 0.5] + 3 * ring for ring in range(3)])
    bonds = np.concatenate([[links, links + 1], [rings, rings + 5]], axis=1)
    edges, weights = normalized_edges(to_torch(np.concatenate([bonds, bonds[::-1]], axis=1), "cpu"), len(owners))
    by_source = edges[0].argsort(stable=True)
    edges, weights, molecule_of = edges[:, by_source], weights[by_source], to_torch(owners, "cpu")
    edge_starts = np.searchsorted(edges[0].numpy(), starts).tolist()
    x = to_torch(normal((MOST_ATOMS * MOLECULES, WIDTH), np.float32), "cpu")
    for first in itertools.cycle(random.permutation(len(sizes) - MOLECULES).tolist()):
        low, high = starts[[first, first + MOLECULES]].tolist()
        own = slice(edge_starts[first], edge_starts[first + MOLECULES])
        yield x[: high - low], edges[:, own] - low, weights[own], molecule_of[low:high] - first


def _gcn(entrant: str) -> Runs:
    import torch

    from examples.gcn import GCNConv

    conv: Any = GCNConv
    if entrant != OURS:
        from torch_geometric import nn

        conv = functools.partial(nn.GCNConv, normalize=False)
    layers, head = [conv(WIDTH, WIDTH) for _ in range(3)], torch.nn.Linear(WIDTH, CLASSES)
    scatter, batches = _scatter_of(entrant), _molecules()

    def forward() -> Any:
        x, edges, weights, owners = next(batches)
        for layer in layers:
            x = layer(x, edges, weights).relu()
        return head(scatter(x, owners, dim=0, dim_size=MOLECULES, reduce="mean"))

    step = step_of(torch.nn.ModuleList([*layers, head]), forward, MOLECULES)["step"].call
    return {"step": _each(lambda _: step(), range(BATCHES))}


def molecules(title: str, inputs: Inputs, targets: dict[str, float]) -> Race:
    return _against("PyG", title, targets, _gcn)
