"""Sparse convolution and pooling on the scan. Every window is 3x3x3 with padding 1; stride 1 means submanifold."""

import functools
import importlib
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

import phikernels as phi
from tools.benchmark.frameworks import to_paddle, to_torch
from tools.benchmark.inputs import GRID, Inputs, normal
from tools.benchmark.races import OURS, Array, Entrant, Race, Run, Runs, on_host, our_runs

GPU_PEERS = ("spconv", "spconv_triton")


@dataclass(frozen=True)
class Layer:
    """A convolution, or with no `kernel` a max-pool."""

    inputs: Inputs
    sites: Array
    x: Array
    kernel: Array | None
    stride: int

    @property
    def shape(self) -> tuple[int, ...]:
        return (int(self.sites[0].max()) + 1, *GRID, self.x.shape[1])

    @property
    def call(self) -> tuple[str, list[phi.Tensor], dict[str, Any]]:
        window = {"paddings": 1, "strides": self.stride}
        if self.kernel is None:
            return "sparse_maxpool", [], window | {"kernel_sizes": 3}
        return "sparse_conv3d", [self.inputs.tensor(self.kernel)], window | {"subm": self.stride == 1}

    @functools.cached_property
    def table(self) -> Array:
        op, others, attrs = self.call
        x = phi.sparse_coo(self.sites, self.inputs.tensor(self.x), self.shape)
        table: Array = phi.dispatch(op, x, *others, **attrs)[1].numpy()
        return table

    @functools.cached_property
    def grad(self) -> Array:
        return normal((int(self.table[2].max()) + 1, self.x.shape[1]), self.x.dtype, seed=2)


def _ours(layer: Layer) -> Runs:
    (op, others, attrs), tensor = layer.call, layer.inputs.tensor
    sites, values, shape = tensor(layer.sites), tensor(layer.x), layer.shape

    def fresh() -> list[phi.Tensor]:
        return [phi.sparse_coo(sites, values, shape), *others]

    return our_runs(op, fresh, fresh(), tensor(layer.grad), **attrs)


def allow_spconv_backward() -> None:
    """spconv's backward asks torch for a CUDA stream even on the CPU, which a CPU-only torch refuses."""
    import torch
    from spconv.pytorch import ops

    if not torch.cuda.is_available():
        ops.get_current_stream = lambda: 0


def _our_order(layer: Layer, out_sites: Any) -> Array:
    """The rows of spconv's output, in the order of ours."""
    return np.arange(len(out_sites)) if layer.stride == 1 else np.lexsort(on_host(out_sites)[0].T[::-1])


def _spconv(layer: Layer) -> Runs:
    from spconv.core import ConvAlgo
    from spconv.pytorch import ops

    allow_spconv_backward()
    place, subm = layer.inputs.place, layer.stride == 1
    sites, x = to_torch(np.ascontiguousarray(layer.sites.T), place), to_torch(layer.x, place)
    window = ([3] * 3, [layer.stride] * 3, [1] * 3, [1] * 3, [0] * 3)
    build = functools.partial(ops.get_indice_pairs, sites, layer.shape[0], list(GRID), ConvAlgo.Native, *window, subm)
    out_sites, pairs, counts = book = build()
    order = _our_order(layer, out_sites)
    grad = to_torch(layer.grad[np.argsort(order)], place)

    def read(out: Any) -> list[Array]:
        return [on_host(out)[0][order]]

    if layer.kernel is None:
        apply: Callable[..., Any] = functools.partial(ops.indice_maxpool, x)
        backward = Run(functools.partial(ops.indice_maxpool_backward, x, apply(*book[1:], len(order)), grad, *book[1:]))
    else:
        weight, how = to_torch(np.moveaxis(layer.kernel, 4, 0).copy(), place), {"subm": subm, "algo": ConvAlgo.Native}
        apply = functools.partial(ops.indice_conv, x, weight, **how)
        backward = Run(
            functools.partial(ops.indice_conv_backward, x, weight, grad, pairs, counts, **how),
            lambda grads: on_host([grads[0], grads[1].movedim(0, 4)]),
        )

    def cold() -> Any:
        new_sites, *rulebook = build()
        return apply(*rulebook, len(new_sites)), new_sites

    return {
        "cold": Run(cold, lambda result: [on_host(result[0])[0][_our_order(layer, result[1])]]),
        "warm": Run(lambda: apply(pairs, counts, len(order)), read),
        "backward": backward,
    }


def _spconv_layer(package: str, layer: Layer) -> Runs:
    """On a GPU, spconv's layers choose its implicit GEMM. Only a submanifold layer can reuse its rulebook."""
    import torch

    spconv = importlib.import_module(f"{package}.pytorch")
    assert layer.kernel is not None
    place, width = layer.inputs.place, layer.x.shape[1]
    sites, x = to_torch(np.ascontiguousarray(layer.sites.T), place), to_torch(layer.x, place, leaf=True)
    kind = spconv.SubMConv3d if layer.stride == 1 else spconv.SparseConv3d
    module = kind(width, width, 3, layer.stride, 1, bias=False, indice_key="shared")
    module.weight = torch.nn.Parameter(to_torch(np.moveaxis(layer.kernel, 4, 0).copy(), place))

    def cold() -> Any:
        return module(spconv.SparseConvTensor(x, sites, list(GRID), layer.shape[0]))

    def read(result: Any) -> list[Array]:
        return [on_host(result.features)[0][_our_order(layer, result.indices)]]

    out = cold()
    grad = to_torch(layer.grad[np.argsort(_our_order(layer, out.indices))], place)
    backward = Run(
        lambda: torch.autograd.grad(out.features, [x, module.weight], grad, retain_graph=True),
        lambda grads: on_host([grads[0], grads[1].movedim(0, 4)]),
    )
    keyed = out.replace_feature(x)
    warm = {"warm": Run(torch.no_grad()(lambda: module(keyed)), read)} if layer.stride == 1 else {}
    return {"cold": Run(torch.no_grad()(cold), read), "backward": backward} | warm


def _torch_rulebook(sites: Any, stride: int) -> tuple[list[tuple[Any, Any]], int]:
    """Each tap's input and output rows, by sorting and binary search, and the number of outputs."""
    import torch

    extents = [(extent - 1) // stride + 1 for extent in GRID]
    steps = (extents[1] * extents[2], extents[2], 1)
    by_axis = []
    for coordinates, extent, step in zip(sites[1:].long(), extents, steps, strict=True):
        moved = [coordinates + 1 - tap for tap in range(3)]
        by_axis.append([((m % stride == 0) & (m >= 0) & (m < extent * stride), m // stride * step) for m in moved])
    base, hits = sites[0].long() * extents[0] * steps[0], []
    for (z_lands, z), (y_lands, y), (x_lands, x) in itertools.product(*by_axis):
        rows = (z_lands & y_lands & x_lands).nonzero()[:, 0]
        hits.append((rows, (base + z + y + x)[rows]))
    cells, order = hits[13][1].sort() if stride == 1 else (torch.cat([cell for _, cell in hits]).unique(), None)
    pairs = []
    for rows, wanted in hits:
        at = torch.searchsorted(cells, wanted).clamp_(max=len(cells) - 1)
        found = cells[at] == wanted
        pairs.append((rows[found], at[found] if order is None else order[at[found]]))
    return pairs, len(cells)


def _gather_gemm_scatter(layer: Layer) -> Runs:
    """In torch. The centre tap of a submanifold convolution is one dense product."""
    assert layer.kernel is not None
    sites, x, grad = (to_torch(array, layer.inputs.place) for array in (layer.sites, layer.x, layer.grad))
    weights = to_torch(layer.kernel, layer.inputs.place).flatten(0, 2)
    subm = layer.stride == 1
    taps = [tap for tap in range(27) if not (subm and tap == 13)]

    def forward(pairs: list[tuple[Any, Any]], rows: int) -> Any:
        out = x @ weights[13] if subm else x.new_zeros(rows, x.shape[1])
        for tap in taps:
            out.index_add_(0, pairs[tap][1], x.index_select(0, pairs[tap][0]) @ weights[tap])
        return out

    book = _torch_rulebook(sites, layer.stride)

    def backward() -> Any:
        x_grad, weight_grads = grad @ weights[13].T if subm else x.new_zeros(x.shape), weights.new_empty(weights.shape)
        if subm:
            weight_grads[13] = x.T @ grad
        for tap in taps:
            sources, targets = book[0][tap]
            arriving = grad.index_select(0, targets)
            weight_grads[tap] = x.index_select(0, sources).T @ arriving
            x_grad.index_add_(0, sources, arriving @ weights[tap].T)
        return x_grad, weight_grads.unflatten(0, (3, 3, 3))

    cold = Run(lambda: forward(*_torch_rulebook(sites, layer.stride)))
    return {"cold": cold, "warm": Run(lambda: forward(*book)), "backward": Run(backward)}


def _paddle(layer: Layer) -> Runs:
    import paddle
    from paddle.sparse.nn import functional

    x = paddle.sparse.sparse_coo_tensor(to_paddle(layer.sites), to_paddle(layer.x), list(layer.shape))
    x.stop_gradient = False
    leaves = [x] if layer.kernel is None else [x, to_paddle(layer.kernel, leaf=True)]
    if layer.kernel is None:
        forward = functools.partial(functional.max_pool3d, x, 3, stride=layer.stride, padding=1)
    else:
        conv = functional.subm_conv3d if layer.stride == 1 else functional.conv3d
        forward = functools.partial(conv, *leaves, stride=layer.stride, padding=1)

    def read(results: Any) -> list[Array]:
        return on_host([each.values() if each.is_sparse() else each for each in results])

    out = forward()
    grad = paddle.sparse.sparse_coo_tensor(out.indices(), to_paddle(layer.grad), out.shape)
    return {
        "cold": Run(paddle.no_grad()(lambda: [forward()]), read),
        "backward": Run(lambda: paddle.grad([out], leaves, [grad], retain_graph=True), read),
    }


def race(
    title: str,
    inputs: Inputs,
    targets: dict[str, float],
    *,
    width: int = 64,
    stride: int = 1,
    pool: bool = False,
    dtype: str = "float32",
    batch: int = 1,
    shuffled: bool = False,
    with_paddle: bool = False,
) -> Race:
    sites = inputs.sites(batch)
    if shuffled:
        sites = np.ascontiguousarray(np.random.default_rng(0).permutation(sites, axis=1))
    x = normal((sites.shape[1], width), dtype)
    # spconv's maximum starts from zero, so it is right only for values that are not negative.
    layer = Layer(
        inputs, sites, np.abs(x) if pool else x, None if pool else normal((3, 3, 3, width, width), dtype), stride
    )
    peers: list[tuple[str, str, Callable[[Layer], Runs]]] = []
    peers += [("spconv", "spconv", _spconv)] if dtype not in ("float64", "bfloat16") or pool else []
    peers += [] if pool else [("torch gather-GEMM-scatter", "torch", _gather_gemm_scatter)]
    if inputs.place != "cpu" and not pool:
        peers += [(f"{each} layer", each, functools.partial(_spconv_layer, each)) for each in GPU_PEERS]
    peers += [("Paddle", "paddle", _paddle)] if with_paddle else []
    entrants = [Entrant(n, needs, functools.partial(f, layer)) for n, needs, f in [(OURS, OURS, _ours), *peers]]
    flops = 0 if pool or dtype != "float32" else 2 * layer.table.shape[1] * width * width
    return Race(title, entrants, targets, flops=flops, traffic=x.nbytes + layer.grad.nbytes if pool else 0)
