"""Exported and TorchScript programs that a release saved still run, and what is saved today can be loaded."""

import io
from pathlib import Path

import pytest
import torch
from bridge.stored_programs import Joined, Layers, Ops, inputs, reductions
from torch.testing import assert_close

import phikernels.torch as pt

HERE = Path(__file__).parent
pytestmark = [pytest.mark.usefixtures("host_only"), pytest.mark.filterwarnings("ignore:.*torch.jit.")]


def exported(file):
    return torch.export.load(file).module()


@pytest.mark.parametrize(
    ("name", "load", "source", "total"),
    [
        ("exported-ops-0.2.pt2", exported, Ops, 21.0950),
        ("exported-layers-0.2.pt2", exported, Layers, -0.0134),
        ("exported-joined-0.3.pt2", exported, Joined, 337.3210),
        ("traced-0.2.pt", torch.jit.load, Layers, -0.0134),
        ("scripted-0.2.pt", torch.jit.load, lambda: reductions, 4.3849),
    ],
)
def test_a_stored_program_gives_the_values_and_gradients_of_its_source(name, load, source, total):
    x, *indexes = inputs()
    found, expected = (each(x.requires_grad_(), *indexes) for each in (load(HERE / name), source()))
    assert found.sum().item() == pytest.approx(total, abs=1e-4)
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(each.square().sum(), x) for each in (found, expected)))


class Both(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.ops, self.layers = Ops(), Layers()

    def forward(self, *arguments):
        return self.layers(*arguments).sum(0) + self.ops(*arguments) + self.layers(*arguments).sum(0)


def saved_and_loaded(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    return exported(file)


@pytest.mark.parametrize("decomposed", [False, True])
def test_a_program_with_several_sparse_ops_loads(decomposed):
    program = torch.export.export(Both(), inputs())
    assert_close(
        saved_and_loaded(program.run_decompositions() if decomposed else program)(*inputs()), Both()(*inputs())
    )


def test_the_weights_of_a_program_from_the_first_release_can_be_exported_again():
    """These are the steps that the changelog gives."""

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.norm = torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2)

        def forward(self, x, src, dst):
            return pt.graph_send_recv(self.norm(self.linear(x)), src, dst, out_size=2)[0]

    model, example = Net().eval(), (torch.eye(2), torch.tensor([0, 1]), torch.tensor([1, 1]))
    model.load_state_dict(torch.export.load(HERE / "exported-0.1.pt2").state_dict)
    found = saved_and_loaded(torch.export.export(model, example))(*example)
    assert_close(found, torch.tensor([[0.0, 0], [3, 5]]), rtol=1e-4, atol=0)
