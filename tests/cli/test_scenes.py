import numpy as np
import pytest

import phikernels as phi
from phikernels.datasets import CLASSES, street_scene


@pytest.mark.parametrize("points", [0, 1, 777])
def test_a_scene_has_exactly_the_points_asked_for(points):
    xyz, labels = street_scene(points=points)
    assert (xyz.shape, xyz.dtype, labels.shape, labels.dtype) == ((points, 3), np.float32, (points,), np.int64)


def test_a_scene_depends_on_its_seed_alone():
    first, again, other = (street_scene(seed, 500)[0] for seed in (1, 1, 2))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)


def test_labels_match_the_geometry():
    xyz, labels = street_scene(points=20_000)
    by_class = {name: np.abs(xyz[labels == label]) for label, name in enumerate(CLASSES)}
    assert all(len(points) > 50 for points in by_class.values())
    assert by_class["ground"][:, 2].max() < 0.1
    assert by_class["car"][:, 2].max() < 1.7
    assert by_class["building"][:, 1].min() > 13


@pytest.mark.parametrize("argument", ["seed", "points"])
def test_a_scene_refuses_a_negative_argument(argument):
    with pytest.raises(phi.InvalidArgumentError, match=f"{argument} must be at least 0"):
        street_scene(**{argument: -1})
