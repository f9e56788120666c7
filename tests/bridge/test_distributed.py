"""DDP and FSDP train a model that takes and returns a SparseConvTensor."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import distributed
from torch.testing import assert_close

import phikernels as phi
import phikernels.torch.nn as sparse_nn

WRAPPERS = ("fsdp", "find_unused_parameters", "static_graph")


def network():
    torch.manual_seed(0)
    return sparse_nn.SparseSequential(sparse_nn.SubMConv1d(1, 2, 3), sparse_nn.SparseConv1d(2, 2, 2, indice_key="key"))


def train(model, ranks):
    """Take two steps on the mean loss of these ranks' inputs."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        optimizer.zero_grad()
        for rank in ranks:
            x = sparse_nn.SparseConvTensor(torch.tensor([[1.0], [2 + rank]]), torch.tensor([[0, 0], [0, 1]]), [3], 1)
            with phi.options(backends=["reference"]):
                (model(x).features.square().mean() / len(ranks)).backward()
        optimizer.step()


def work(rank):
    from torch.distributed.fsdp import fully_shard

    distributed.init_process_group("gloo", init_method=Path("store").absolute().as_uri(), rank=rank, world_size=2)
    mesh, weights = distributed.init_device_mesh("cpu", (2,)), {}
    for wrapper in WRAPPERS:
        model = network()
        if wrapper == "fsdp":
            fully_shard(model[1], mesh=mesh)
            train(fully_shard(model, mesh=mesh), [rank])
        else:
            train(torch.nn.parallel.DistributedDataParallel(model, **{wrapper: True}), [rank])
        weights[wrapper] = [each.full_tensor() if wrapper == "fsdp" else each for each in model.parameters()]
    torch.save(weights, f"weights{rank}.pt")
    distributed.destroy_process_group()


@pytest.mark.usefixtures("host_only")
def test_two_processes_train_as_one_does_on_both_inputs(tmp_path):
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    variables = os.environ | {"GLOO_SOCKET_IFNAME": loopback}
    ranks = [subprocess.Popen([sys.executable, __file__, rank], cwd=tmp_path, env=variables) for rank in "01"]
    try:
        assert [each.wait(600) for each in ranks] == [0, 0]
    finally:
        for each in ranks:
            each.kill()
    train(model := network(), [0, 1])
    expected = {wrapper: list(model.parameters()) for wrapper in WRAPPERS}
    for rank in range(2):
        assert_close(torch.load(tmp_path / f"weights{rank}.pt"), expected)


if __name__ == "__main__":
    work(int(sys.argv[1]))
