"""The models behind the stored exported and TorchScript programs. They use only what their release documents."""

import torch

import phikernels.torch as pt
import phikernels.torch.nn as sparse_nn


class Ops(torch.nn.Module):
    def forward(self, x, edges, sites):
        src, dst = edges[0], edges[1]
        weights = pt.segment_softmax(x[src, 0], dst, num_segments=6)
        hidden = pt.graph_send_ue_recv(x, weights, src, dst)[0] + pt.graph_send_recv(x, src, dst, pool_type="MAX")[0]
        hidden = hidden + pt.scatter_softmax(x, src[:6], 0, 6)
        sequences = pt.sequence_pool(pt.Ragged(x, torch.arange(0, 7, 3)), pooltype="SUM")[0]
        pooled = pt.sparse_maxpool(pt.Sparse(sites.T, hidden, (1, 4, 4, 4, 2)), kernel_sizes=2)[0].values
        return pooled.sum(0) + sequences


class Layers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = sparse_nn.SparseSequential(sparse_nn.SubMConv3d(2, 3, 3), sparse_nn.SparseConv3d(3, 2, 2, 2))

    def forward(self, x, edges, sites):
        return self.layers(sparse_nn.SparseConvTensor(x, sites, [4, 4, 4], 1)).features


class Joined(Layers):
    """Its program from release 0.3 holds the overload `listed`, and both operators that check sites."""

    def forward(self, x, edges, sites):
        both = [self.layers(sparse_nn.SparseConvTensor(each, sites.clone(), [4, 4, 4], 1)) for each in (x, x.cos())]
        return sparse_nn.JoinTable()(both).features + Ops()(x, edges, sites).sum()


def reductions(x: torch.Tensor, edges: torch.Tensor, sites: torch.Tensor):
    largest, _ = pt.scatter_max(x, edges[0, :6], 0, None, 6)
    mean = torch.ops.phikernels.graph_send_recv(x, edges[0], edges[1], pool_type="MEAN", out_size=6)[0]
    weights = pt.scatter_softmax(x, edges[1, :6], 0) + pt.scatter_std(x, edges[1, :6], 0, None, 6)
    return pt.segment_csr(largest + mean * weights, torch.arange(0, 7, 3)) + pt.gather_coo(x, edges[0, :2])


def inputs():
    edges = torch.tensor([[0, 1, 2, 3, 4, 4, 5], [1, 1, 0, 5, 2, 1, 3]])
    sites = torch.tensor([[0, 0, 0, 0], [0, 0, 0, 1], [0, 1, 2, 1], [0, 3, 3, 3], [0, 2, 1, 0], [0, 1, 1, 1]]).int()
    return torch.arange(12.0).view(6, 2).sin(), edges, sites
