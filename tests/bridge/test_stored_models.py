"""`model-0.1.pt` stands for the files on users' disks, so it is never rewritten."""

from pathlib import Path

import pytest
import torch
from bridge.stored_objects import objects

pytestmark = pytest.mark.usefixtures("host_only")


@pytest.fixture
def stored():
    return torch.load(Path(__file__).parent / "model-0.1.pt", weights_only=False)


def test_a_whole_model_from_the_first_release_gives_its_stored_output_and_trains(stored):
    out = stored["model"](stored["input"])
    torch.testing.assert_close(out.features, stored["output"].features)
    assert torch.equal(out.indices, stored["output"].indices)
    out.features.sum().backward()
    assert all(parameter.grad is not None for parameter in stored["model"].parameters())


def test_a_stored_tensor_still_finds_its_way_back_through_inverse_layers(stored):
    out = stored["model"][6](stored["model"][5](stored["middle"]))
    torch.testing.assert_close(out.features, stored["output"].features)


def test_the_other_stored_objects_open(stored):
    fresh = objects()
    assert (stored["algo"], stored["functions"]) == (fresh["algo"], fresh["functions"])
    assert stored["frozen"].thaw().tolist() == [2, 0]
    for name in ("sparse", "ragged"):
        assert type(stored[name]) is type(fresh[name])
        assert torch.equal(stored[name].values, fresh[name].values)
