"""Run under `phikernels.compat`: PyG must give the same results and gradients with torch_scatter as without it."""

import torch
import torch_geometric
import torch_scatter
from torch.testing import assert_close
from torch_geometric import EdgeIndex, Index, nn, utils
from torch_geometric.nn.models.tgn import LastAggregator

import phikernels as phi

torch.manual_seed(0)
torch.set_num_threads(1)
NODES, WIDTH = 12, 4
x = torch.randn(NODES, WIDTH, dtype=torch.float64, requires_grad=True)
batch, ptr = torch.tensor([0] * 3 + [2] * 5 + [3] * 4), torch.tensor([0, 3, 3, 8, 12])
edges = utils.sort_edge_index(torch.randint(NODES - 1, (2, 40)).unique(dim=1), sort_by_row=False)
sorted_edges = EdgeIndex(edges, sparse_size=(NODES, NODES), sort_order="col").fill_cache_()
masked = torch.where((batch == 2) | (torch.arange(NODES) == 0), -torch.inf, 0)[:, None]


def results(module, call, uses_torch_scatter):
    torch_geometric.typing.WITH_TORCH_SCATTER = uses_torch_scatter
    with phi.trace() as records:
        out = call(module)
    assert bool(records) == uses_torch_scatter
    leaves = [x, *(module.parameters() if module else ())]
    return out, torch.autograd.grad(out.sin().sum(), leaves, materialize_grads=True)


def compare(call, module=None):
    module = module and module.double()
    assert_close(results(module, call, True), results(module, call, False))


assert torch_geometric.typing.WITH_TORCH_SCATTER
for reduce in ("sum", "mean", "min", "max"):
    compare(lambda _, reduce=reduce: utils.segment(x, ptr, reduce))
    compare(lambda _, reduce=reduce: utils.segment(x, Index(ptr, is_sorted=True), reduce))
compare(lambda _: utils.segment(x + masked, ptr, "max"))
compare(lambda _: utils.softmax(x, ptr=ptr))
compare(lambda _: utils.softmax(x + masked, ptr=ptr))
compare(lambda _: utils._segment.segment_logsumexp(x, ptr[[0, 1, 3, 4]], 0))
# No group is empty, because PyG's own argmax names an arbitrary row for an empty one.
compare(lambda last: last(x, torch.arange(NODES) % 4, torch.arange(NODES).cos(), 4), LastAggregator())

for aggregation in (
    nn.aggr.MultiAggregation(["softmax", "powermean"]),
    nn.aggr.StdAggregation(),
    nn.aggr.SoftmaxAggregation(learn=True),
    nn.aggr.AttentionalAggregation(torch.nn.Linear(WIDTH, 1)),
    nn.aggr.DeepSetsAggregation(torch.nn.Linear(WIDTH, 3), torch.nn.Linear(3, 2)),
):
    compare(lambda aggregate: aggregate(x, ptr=ptr), aggregation)

# PyG reduces by `ptr` only when it is asked for the same bits on every run.
torch.use_deterministic_algorithms(True)
for layer in (
    nn.GATConv(WIDTH, 3, heads=2, add_self_loops=False),
    nn.GATv2Conv(WIDTH, 3, add_self_loops=False),
    nn.TransformerConv(WIDTH, 3, heads=2),
    nn.EdgeConv(torch.nn.Linear(2 * WIDTH, 3)),
    nn.GENConv(WIDTH, WIDTH, norm=None),
):
    compare(lambda convolve: convolve(x, sorted_edges), layer)

# On a GPU, PyG hands these three to torch_scatter.
for reduce in ("min", "max", "mul"):
    ours, theirs = (each(x, batch, 0, dim_size=5, reduce=reduce) for each in (torch_scatter.scatter, utils.scatter))
    assert_close(*((out, torch.autograd.grad(out.sin().sum(), x)) for out in (ours, theirs)))
print("PyG agrees")
