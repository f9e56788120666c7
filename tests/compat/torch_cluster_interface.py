"""Run under `phikernels.compat`: the ways in which programs reach torch_cluster."""

import importlib
import io

import pytest
import torch
import torch_cluster
from torch import tensor
from torch_cluster import fps, grid_cluster, nearest
from torch_cluster.knn import knn, knn_graph
from torch_cluster.radius import radius, radius_graph

import phikernels.torch as pt

LINE, BATCH, PTR = tensor([0.0, 3, 1, 2, 9], requires_grad=True), tensor([0, 0, 0, 2, 2]), tensor([0, 3, 3, 5])


def check_searches():
    assert radius_graph(LINE, 1.5, BATCH).tolist() == [[2, 0], [0, 2]]
    assert radius_graph(LINE, 5, BATCH, True, 1, "target_to_source").tolist() == [[0, 1, 2, 3, 4]] * 2
    assert radius(LINE, LINE[:1], 4, max_num_neighbors=-1, ignore_same_index=True).tolist() == [[0, 0, 0], [1, 2, 3]]
    assert knn_graph(LINE.half(), 1, BATCH, batch_size=7).tolist() == [[2, 2, 0, 4, 3], [0, 1, 2, 3, 4]]
    assert knn_graph(torch.ones(4, 2), 1).tolist() == [[1, 0, 0, 0], [0, 1, 2, 3]]
    assert knn(LINE.long(), tensor([8]), 2, BATCH * 0).tolist() == [[0, 0], [4, 1]]
    assert knn(torch.empty(0), torch.ones(2, 3), 1).shape == radius_graph(torch.empty(0, 3), 1.0).shape == (2, 0)
    arrows = tensor([[-1.0, 0], [0, 0], [1e30, 1e29], [1e-30, 1e-30], [1, 3]])
    assert knn(arrows, tensor([[1.0, 0]]), 5, cosine=True)[1].tolist() == [2, 3, 4, 1, 0]
    assert knn_graph(arrows, 1, cosine=True)[0, 2] == 3
    assert nearest(tensor([2.9, 2.9]), LINE, tensor([0, 2]), BATCH).tolist() == [1, 3]
    assert grid_cluster(LINE.long(), tensor([2]), tensor([-1.0])).tolist() == [0, 2, 1, 1, 5]


def check_sampling():
    for samples in ({"batch": BATCH}, {"ptr": PTR}, {"ptr": PTR.tolist()}, {"batch": BATCH.int(), "batch_size": 3}):
        assert fps(LINE, random_start=False, **samples).tolist() == [0, 1, 3]
        assert fps(LINE, ratio=tensor([0.1, 1, 1]), random_start=False, **samples).tolist() == [0, 3, 4]
    assert fps(LINE, ratio=1, random_start=False, ptr=[1, 4]).tolist() == [1, 2, 3]
    assert [len(fps(torch.rand(count, 2, 2), ratio=0.1)) for count in (0, 10, 11)] == [0, 1, 2]
    starts = []
    for seed in [*range(30), 0]:
        torch.manual_seed(seed)
        starts.append(fps(LINE, BATCH, 0.1).tolist())
    assert starts[-1] == starts[0] and tensor(starts).unique().tolist() == [0, 1, 2, 3, 4]


def check_errors():
    for call, message in [
        (lambda: radius_graph(LINE, 1, BATCH, batch_size=2), "batch has the sample 2, which does not fit batch_size 2"),
        (lambda: knn(LINE, LINE, 1, BATCH), "batch_x has several samples, so batch_y must be given"),
        (lambda: knn_graph(LINE, 1, flow="forward"), "flow must be"),
        (lambda: knn_graph(LINE / 0, 1, cosine=True), "x must be finite"),
        (lambda: nearest(LINE, LINE, BATCH.flip(0), BATCH), "^nearest: batch_x must be sorted"),
        (lambda: nearest(LINE, LINE / 0), "^nearest: y must be finite"),
        (lambda: nearest(LINE, LINE, BATCH, BATCH * 0), "y has no points in a sample"),
        (lambda: fps(LINE, BATCH.flip(0)), "batch must be sorted"),
        (lambda: fps(LINE, BATCH[1:]), r"batch must have shape \[5\]"),
        (lambda: fps(LINE, ptr=[0, 6]), "ptr must be"),
        (lambda: fps(LINE, BATCH, tensor([0.5, 0.5])), "one for each of 3 samples"),
        (lambda: fps(LINE, ratio=-0.5), "ratio must be finite and at least 0"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(NotImplementedError, match=r"does not provide torch_cluster\.random_walk"):
        torch_cluster.random_walk(BATCH, BATCH, BATCH, 1)
    with pytest.raises(ImportError, match=r"does not provide torch_cluster\.graclus: .*only the searches"):
        importlib.import_module("torch_cluster.graclus")


def check_operators():
    operators = torch.ops.torch_cluster
    assert torch_cluster.cuda_version == operators.cuda_version() and "batch_size" in knn.__doc__
    assert operators.radius(LINE, LINE, PTR, PTR, 1.5, 32, 1, True).tolist() == [[0, 2], [2, 0]]
    assert operators.knn(LINE, tensor([8.0]), None, None, 1, False, 1).tolist() == [[0], [4]]
    assert operators.nearest(LINE, tensor([9.0, 0]), PTR, tensor([0, 1, 1, 2])).tolist() == [0, 0, 0, 1, 1]
    assert operators.fps(LINE, PTR, tensor(0.5), False).tolist() == [0, 1, 3]
    assert operators.grid(LINE, tensor([4.0]), None, None).tolist() == [0, 0, 0, 0, 2]


class Abstraction(torch.nn.Module):
    """Feeds each search with the result of another, whose size depends on the data."""

    def forward(self, x, batch):
        kept = fps(x, batch, 0.5, False)
        centres, owners = x[kept], batch[kept]
        pairs = [radius(x, centres, 0.5, batch, owners), knn(centres, x, 2, owners, batch, True)]
        graphs = [knn_graph(centres, 2, owners), radius_graph(x, 0.4, batch)]
        clusters = nearest(x, centres, batch, owners) + grid_cluster(x, torch.full([3], 0.3))
        return x[torch.cat(pairs + graphs, 1).flatten()].square().sum() + (x[:, 0] * clusters).sum()


def with_ops(x, batch):
    centres = x[pt.farthest_points(x, tensor([3, 4]), batch)]
    pairs = torch.cat([pt.radius_pairs(x, centres, radius=0.5), pt.nearest_pairs(x, None, batch, k=2)], 1)
    return x[pairs.flatten()].square().sum() + (x[:, 0] * pt.grid_clusters(x, x.amax(0) / 3)).sum()


def inputs(count):
    return torch.rand(count, 3, requires_grad=True), (torch.arange(count) > count // 3).long()


def check_recorded():
    model, stored = Abstraction(), io.BytesIO()
    torch.jit.save(torch.jit.script(model), stored)
    stored.seek(0)
    for plain, recorded in [
        (model, torch.jit.load(stored)),
        (model, torch.jit.trace(model, inputs(9))),
        *((each, torch.compile(each, backend="aot_eager", fullgraph=True, dynamic=True)) for each in (model, with_ops)),
    ]:
        for arguments in (inputs(20), inputs(31)):
            values = [each(*arguments) for each in (plain, recorded)]
            torch.testing.assert_close(*((each, *torch.autograd.grad(each, arguments[0])) for each in values))


for check in (check_searches, check_sampling, check_errors, check_operators, check_recorded):
    check()
print("the interface holds")
