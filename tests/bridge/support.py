"""Inputs and small networks that the bridge's tests share."""

import contextlib
import math

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import phikernels as phi
import phikernels.torch as pt
import phikernels.torch.nn as sparse_nn

GRID, BATCH = [7, 8, 9], 2


class RecordOps(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "phikernels":
            self.calls.append((func, args, kwargs))
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def voxels(sites=60, channels=3, dtype=torch.float32):
    """Features, and int32 rows of (batch, z, y, x) in no order."""
    indices = random_sites(sites, GRID)
    return torch.randn(sites, channels, dtype=dtype), indices


def random_sites(count, shape):
    cells = torch.randperm(BATCH * math.prod(shape))[:count]
    return torch.stack(torch.unravel_index(cells, (BATCH, *shape)), 1).int()


def on_a_line(columns, values, sparse=sparse_nn):
    """A tensor of one channel on a 1 x 1 x 6 grid."""
    indices = torch.tensor([[0, 0, 0, column] for column in columns], dtype=torch.int32)
    return sparse.SparseConvTensor(torch.tensor(values, dtype=torch.float32)[:, None], indices, [1, 1, 6], 1)


def in_site_order(x):
    """The indices and the features, sorted by site."""
    order = torch.argsort(x.indices.long() @ 2 ** (12 * torch.arange(x.indices.shape[1]).flip(0)), stable=True)
    return x.indices[order], x.features[order]


def sparse_tensor(features, indices):
    return sparse_nn.SparseConvTensor(features, indices, GRID, BATCH)


def graph(nodes=8, edges=20, width=4):
    return torch.randn(nodes, width, requires_grad=True), torch.randint(nodes, (2, edges))


def strided_network(sparse=sparse_nn):
    """Every kind of layer, from either module. It has four rulebooks, and ends on the sites that it starts from."""
    return sparse.SparseSequential(
        sparse.SubMConv3d(3, 4, 3, bias=False, indice_key="fine"),
        torch.nn.ReLU(inplace=True),
        sparse.SparseConv3d(4, 5, 3, stride=2, padding=1, indice_key="strided"),
        torch.nn.BatchNorm1d(5),
        sparse.SubMConv3d(5, 6, 1),
        sparse.SubMConv3d(6, 5, 3),
        torch.nn.Sigmoid(),
        sparse.SparseMaxPool3d(2, indice_key="pooled"),
        sparse.SparseInverseConv3d(5, 5, 2, "pooled"),
        sparse.SparseInverseConv3d(5, 4, 3, "strided"),
        sparse.SubMConv3d(4, 2, 3, indice_key="fine"),
    )


def attention(x, edges):
    src, dst = edges[0], edges[1]
    weights = pt.segment_softmax((x[src] * x[dst]).sum(1), dst, num_segments=x.shape[0])
    hidden, _ = pt.graph_send_ue_recv(x, weights, src, dst)
    hidden, _ = pt.graph_send_ue_recv(hidden, weights.detach(), src, dst)
    return pt.graph_send_recv(hidden.tanh(), src, dst, pool_type="MEAN", out_size=x.shape[0])[0]


def with_gradients(out, *leaves):
    """`out`, and the gradients of a loss in which each of its elements counts differently."""
    weights = torch.arange(out.numel()).reshape(out.shape).cos().to(out.dtype)
    return out.detach(), *torch.autograd.grad(out, leaves, weights)


def as_torch(value, requires_grad=False):
    """A sample's argument, or an op's output, as the bridge has it."""
    if value is None:
        return None
    if isinstance(value, list):
        return [as_torch(member, requires_grad) for member in value]
    value = phi.tensor(value, place=torch.get_default_device())
    values = torch.from_dlpack(value.values.freeze())
    values.requires_grad_(requires_grad and values.is_floating_point())
    if value.layout is phi.Layout.SPARSE_COO:
        return pt.Sparse(torch.from_dlpack(value.indices), values, value.shape)
    if value.layout is phi.Layout.SPARSE_CSR:
        crows, cols = (torch.from_dlpack(part).long() for part in (value.crows, value.cols))
        matrix = torch.sparse_csr_tensor(crows, cols, values.detach(), value.shape, check_invariants=False)
        return matrix.requires_grad_(values.requires_grad)
    if value.layout is phi.Layout.RAGGED:
        levels = tuple(map(torch.from_dlpack, value.levels))
        return pt.Ragged(values, levels if len(levels) > 1 else levels[0])
    return values


def values_of(value):
    if isinstance(value, list):
        return [values_of(member) for member in value]
    if isinstance(value, torch.Tensor) and value.is_sparse_csr:
        return value.values()
    return value.values if isinstance(value, (pt.Sparse, pt.Ragged)) else value
