import copy
import re

import numpy as np
import pytest

import phikernels as phi
from phikernels.cli.demo.network import ObstacleNetwork
from phikernels.cli.demo.pillars import find_pillars
from phikernels.cli.demo.recorder import Recorder
from phikernels.core.devices import CPU
from phikernels.datasets import street_scene

WITH_GRADIENTS = {"sparse_conv3d", "sparse_maxpool", "graph_send_recv", "sequence_pool", "relu", "add"}
OPS = WITH_GRADIENTS | {f"{op}_grad" for op in WITH_GRADIENTS} | {"voxelize", "mode"}
AGREES = "Every kernel agrees with reference."


@pytest.fixture(scope="module")
def scan():
    return street_scene(points=4000)[0]


@pytest.fixture
def demo(cli, tmp_path):
    def run(points, *options, status=0):
        np.save(tmp_path / "scan.npy", points)
        return cli("demo", tmp_path / "scan.npy", "--steps", 2, *options, status=status)

    return run


def served(result):
    rows = [line.split() for line in result.stdout.splitlines()]
    return {(row[0], row[1]) for row in rows if row and row[0] in OPS}


def findings(result):
    """The map and the loss: all that depends on the points alone."""
    return [line for line in result.stdout.splitlines() if re.fullmatch("[ .#]+|Over .*", line)]


def test_the_demo_learns_on_the_cpu_backend_and_agrees_with_reference(cli):
    result = cli("demo")
    assert served(result) == {(op, "cpu") for op in OPS}
    assert result.stdout.endswith(f"{AGREES}\n")
    assert result.stdout.isascii()
    _, right, free = map(int, re.findall(r"(\d+)%", result.stdout))
    assert right > max(free, 90)


@pytest.mark.parametrize("name", ["street_scan.npy", "kitti_000008.bin"])
def test_the_demo_runs_on_real_scans(cli, data_dir, name):
    result = cli("demo", data_dir / name, "--steps", 2)
    assert served(result) == {(op, "cpu") for op in OPS}
    assert AGREES in result.stdout


def test_the_demo_claims_no_agreement_when_reference_serves_everything(demo, scan):
    with phi.options(backends=["reference"]):
        result = demo(scan)
    assert served(result) == {(op, "reference") for op in OPS}
    assert AGREES not in result.stdout


def test_the_demo_runs_on_the_gpu_place(demo, cupy, scan):
    result = demo(scan[::20], "--place", "gpu")
    assert served(result) == {(op, "cuda") for op in OPS}
    assert AGREES in result.stdout


def test_the_demo_says_why_it_cannot_use_a_gpu(mistake):
    assert mistake("demo", "--place", "gpu:99").startswith("Error: gpu:99 ")


def test_bad_points_are_left_out_and_counted(demo, scan):
    bad = [[np.nan, 0, 0], [0, np.inf, 0], [0, 0, -np.inf], [1.7e308, 0, 0], [-1.7e308, 5, 5]]
    result = demo(np.concatenate([bad, scan]))
    assert "4,000 points" in result.stdout
    assert "Left out 3 points with NaN or infinite coordinates." in result.stdout
    assert "Left out 2 points more than 10,000 m from" in result.stdout
    assert AGREES in result.stdout


def test_map_coordinates_and_extra_columns_change_nothing(demo, scan):
    on_the_map = scan.astype(np.float64) + np.array([450_000, 5_400_000, 300])
    extended = np.column_stack([on_the_map, np.full(len(scan), np.nan)])
    assert findings(demo(np.asfortranarray(extended, ">f8"))) == findings(demo(scan))


@pytest.mark.parametrize(
    "points",
    [
        [[1, 2, 3]],
        [[0.4, 0.4, 0.4]] * 50,
        [[0, 0, 0], [1e30, -1e30, 1e30]],
        [[0, 0, 0], [-9999, -9999, -9999], [9999, 9999, 9999]],
        [[0, y / 10, 0] for y in range(40)],
    ],
    ids=["one", "identical", "worlds-apart", "largest-grid", "line"],
)
def test_tiny_clouds_work(demo, points):
    result = demo(points)
    assert AGREES in result.stdout
    assert "Warning" not in result.stderr


def test_a_wrong_gradient_kernel_is_the_only_one_blamed(demo, acme, scan):
    acme("relu_grad", lambda ctx, out, out_grad: out_grad.data.copy(), layout="sparse_coo")
    result = demo(scan, status=1)
    assert [line.split()[:2] for line in result.stdout.splitlines() if "WRONG" in line] == [["relu_grad", "acme"]]
    assert "relu_grad (acme, sparse_coo, float32) disagrees with reference: x_grad[" in result.stderr


def test_a_kernel_that_returns_the_wrong_shape_fails_the_demo(demo, acme, scan):
    acme("relu_grad", lambda ctx, out, out_grad: out_grad.data[1:].copy(), layout="sparse_coo")
    assert "acme" in demo(scan, status=1).stderr


def test_pillars_group_voxels_and_link_only_cells_that_touch():
    # The cells (0, 3) and (1, 0) are consecutive in memory, and far apart on the map.
    sites = [[0, 0, 0, 0], [0, 0, 1, 2], [3, 3, 0, 1], [1, 4, 2, 0]]
    pillars = find_pillars(phi.sparse_coo(sites, np.ones((4, 1)), (1, 3, 4, 5, 1)))
    assert pillars.offsets.numpy().tolist() == [0, 2, 3, 4]
    assert pillars.tops.tolist() == [4, 2, 0]
    assert (pillars.sources.numpy().tolist(), pillars.destinations.numpy().tolist()) == ([2, 1], [1, 2])
    assert [row[~np.isnan(row)].tolist() for row in pillars.floors_around.numpy()] == [[1, 0], [2, 0], [1, 2, 0]]


@pytest.mark.parametrize("layer", range(3))
def test_the_backward_pass_matches_finite_differences(scan, layer):
    network, gradients = ObstacleNetwork(scan, CPU), []
    network.optimizer.step = gradients.extend
    cells = len(network.train(Recorder(compare=False)).labels)
    length = np.linalg.norm(gradients[layer])

    def summed_loss(distance):
        moved = copy.copy(network)
        moved.weights = list(network.weights)
        moved.weights[layer] = network.weights[layer] + distance * gradients[layer] / length
        return moved.train(Recorder(compare=False)).loss * cells

    assert (summed_loss(0.002) - summed_loss(-0.002)) / 0.004 == pytest.approx(length, rel=0.01)
