"""Run by pytest under `phikernels.compat`: PyG's searches among points work without pyg-lib."""

import pytest
import torch
from torch_geometric import nn

LINE, BATCH = torch.tensor([[0.0], [1.0], [5.0], [5.5]]), torch.tensor([0, 0, 0, 1])


def test_each_search_keeps_to_its_sample():
    assert nn.radius_graph(LINE, 1.5, BATCH).tolist() == [[1, 0], [0, 1]]
    assert nn.knn_graph(LINE, 1, BATCH).tolist() == [[1, 0, 1], [0, 1, 2]]
    assert nn.radius(LINE, LINE[2:], 1.0).tolist() == [[0, 0, 1, 1], [2, 3, 2, 3]]
    assert nn.knn(LINE, LINE[3:], 2).tolist() == [[0, 0], [3, 2]]
    assert nn.nearest(LINE, LINE[[0, 3]], BATCH, torch.tensor([0, 1])).tolist() == [0, 0, 0, 1]
    assert nn.fps(LINE, BATCH, 0.5, random_start=False).tolist() == [0, 2, 3]
    assert nn.voxel_grid(LINE, 2.0, BATCH).tolist() == [0, 0, 2, 5]


def test_a_batch_may_be_a_strided_view():
    assert nn.knn_graph(LINE, 1, BATCH.repeat_interleave(2)[::2]).tolist() == [[1, 0, 1], [0, 1, 2]]


def test_a_batch_that_does_not_fit_is_refused():
    with pytest.raises(ValueError, match="batch must be sorted"):
        nn.radius_graph(LINE, 1.5, BATCH.flip(0))
    with pytest.raises(ValueError, match="batch_size 1"):
        nn.knn_graph(LINE, 1, BATCH, batch_size=1)


def test_schnet_trains_on_forces():
    torch.manual_seed(0)
    model, positions = nn.SchNet(8, 8, 2, 5, cutoff=3.0), torch.randn(12, 3, requires_grad=True)
    optimizer, wanted, losses = torch.optim.Adam(model.parameters(), 0.01), torch.randn(12, 3), []
    for _ in range(5):
        energy = model(torch.arange(12) % 4 + 1, positions, torch.arange(12) // 6).sum()
        losses.append((torch.autograd.grad(energy, positions, create_graph=True)[0] - wanted).square().mean())
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0]
