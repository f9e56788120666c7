import math

import numpy as np
import pytest
from hypothesis import given
from ops.calls import calls_of
from ops.support import HALVES, INF, NAN, assert_close, flat

import phikernels as phi
from phikernels.ops import voxelize

pytestmark = pytest.mark.usefixtures("backend")


def site_of(point, voxel_size, origin, grid):
    if not np.isfinite(point[:3]).all():
        return None
    zyx = [math.floor((point[axis] - origin[axis]) / voxel_size[axis]) for axis in (2, 1, 0)]
    return (0, *zyx) if all(0 <= cell < extent for cell, extent in zip(zyx, grid, strict=True)) else None


@given(calls_of("voxelize", ["float64"]))
def test_equals_a_loop_over_the_points(call):
    points = call.tensors["points"]
    homes = [site_of(point, **call.attrs) for point in points]
    sites = sorted(set(homes) - {None})
    out, point_rows = call.run()
    assert out.shape == (1, *call.attrs["grid"], points.shape[1])
    assert out.indices.numpy().T.tolist() == [list(site) for site in sites]
    assert flat(point_rows) == [sites.index(home) if home else -1 for home in homes]
    with np.errstate(invalid="ignore"):
        means = [points[point_rows.numpy() == row].mean(axis=0) for row in range(len(sites))]
    assert_close(out, np.reshape(means, (len(sites), points.shape[1])))


def test_columns_are_xyz_and_the_grid_is_zyx():
    out, _ = voxelize(np.float32([[5, 3, 1, 10], [5.5, 2, 1, 20]]), voxel_size=(1, 2, 4), grid=(1, 2, 6))
    assert (out.indices.numpy().T.tolist(), flat(out)) == ([[0, 0, 1, 5]], [5.25, 2.5, 1, 15])


@pytest.mark.parametrize("outside", [-0.25, 2, 2.0**32, 1e38, NAN, INF, -INF])
def test_a_point_outside_the_grid_is_left_out(outside):
    out, point_rows = voxelize(np.float32([[0, outside, 0], [0, 1, 0]]), voxel_size=1, grid=2)
    assert (flat(out), flat(point_rows)) == ([0, 1, 0], [-1, 0])


def test_a_voxels_points_share_its_gradient_and_one_outside_gets_none():
    points = np.float32([[1.5, 0, 0], [0.25, 0, 0], [-1, 0, 0], [0.5, 0, 0]])
    (points_grad,) = phi.vjp("voxelize", points, voxel_size=1, grid=2)[1](np.float32([[2, 4, 6], [INF, 1, 1]]))
    assert points_grad.numpy().tolist() == [[INF, 1, 1], [1, 2, 3], [0, 0, 0], [1, 2, 3]]


def test_a_2048_cubed_grid_keeps_far_apart_points_apart():
    out, point_rows = voxelize(np.float32([[2047, 2047, 2047], [0, 0, 1024], [0, 0, 0]]), voxel_size=1, grid=2048)
    assert (out.indices.numpy()[1].tolist(), flat(point_rows)) == ([0, 1024, 2047], [2, 1, 0])


def test_the_cell_is_worked_out_in_float64():
    # As float32, 0.7 is a little below seven tenths; float32 division would round the quotient up to 7.
    out, _ = voxelize(np.float32([[0.7, 0, 0]]), voxel_size=0.1, grid=10)
    assert out.indices.numpy()[3].tolist() == [6]


@pytest.mark.parametrize("dtype", HALVES)
def test_half_precision_totals_do_not_stall(dtype):
    assert flat(voxelize(np.full((4096, 3), 0.5, dtype), voxel_size=1, grid=1)[0]) == [0.5] * 3


@pytest.mark.parametrize(
    ("name", "value"), [("voxel_size", 0), ("voxel_size", NAN), ("origin", INF), ("grid", 0), ("grid", 2.5)]
)
def test_a_grid_that_makes_no_sense_is_refused(name, value):
    with pytest.raises(phi.InvalidArgumentError, match=f"voxelize: {name} must"):
        voxelize(np.ones((1, 3)), **{"voxel_size": 1, "grid": 2, name: value})
