import errno
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

GRAPH = {
    "features": np.eye(4, 3, dtype=np.float32),
    "labels": np.array([2, 0, 1, 0]),
    "edges": np.array([[0, 1, 2, 1, 2, 3], [1, 2, 3, 0, 1, 2]]),
    "train": np.array([2, 3]),
    "val": np.array([0]),
    "test": np.array([1]),
}


@pytest.fixture
def refusal(example, tmp_path, monkeypatch, capsys):
    """Runs an example that must stop with a usage error, and returns the message."""
    monkeypatch.chdir(tmp_path)

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        with pytest.raises(SystemExit, match="2"):
            example(name).main()
        return capsys.readouterr().err.splitlines()[-1]

    return run


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"edges": GRAPH["edges"].T.astype(">u2")},
        {"edges": GRAPH["edges"][:, :3].astype(float)},
        {"labels": np.eye(3)[GRAPH["labels"]]},
        {"labels": GRAPH["labels"][:, None]},
        {"train": np.array([False, False, True, True]), "test": np.array([0, 1, 0, 0], np.uint8)},
        {"features": np.asfortranarray(GRAPH["features"], bool)},
    ],
    ids=["plain", "edge-rows", "one-way", "one-hot", "label-column", "masks", "bool-features"],
)
def test_a_graph_is_the_same_however_it_was_saved(example, tmp_path, changes):
    np.savez(tmp_path / "graph.npz", **GRAPH | changes)
    graph = example("gcn").read_graph(str(tmp_path / "graph.npz"))
    torch.testing.assert_close(graph._asdict(), {name: torch.from_numpy(array) for name, array in GRAPH.items()})


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"edges": GRAPH["edges"] + 1}, "edges must hold whole numbers from 0 to 3, got 4"),
        ({"edges": GRAPH["edges"] / 2}, "got 0.5"),
        ({"edges": np.eye(4)}, "edges must be [2, edges] or [edges, 2]"),
        ({"train": [-1]}, "train must hold whole numbers"),
        ({"test": np.zeros(4, bool)}, "test holds no nodes"),
        ({"labels": ["a", "b", "a", "b"]}, "labels must hold finite numbers"),
        ({"features": GRAPH["features"].T}, "a row for each node"),
        ({"features": GRAPH["features"] * np.nan}, "features must hold finite numbers"),
        ({"val": None}, "no array named val"),
    ],
)
def test_a_graph_that_cannot_be_right_is_refused_with_the_cause(refusal, changes, cause):
    np.savez("graph.npz", **{name: array for name, array in (GRAPH | changes).items() if array is not None})
    assert cause in refusal("gcn", "graph.npz")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--device=cuda:99"], "there is no cuda:99"),
        (["--device=tpu"], "must be cpu, cuda or cuda:N"),
        (["--picture=out.bmp"], "must end in one of"),
        (["--picture=absent/out.png"], "a folder that exists"),
        (["--picture=."], "must be a file"),
        (["--columns=5"], "none was given"),
        (["nan.bin", "--columns=3", "--dtype=float64"], "no usable points"),
    ],
)
def test_the_unet_finds_a_mistake_before_it_trains(refusal, arguments, cause):
    pytest.importorskip("matplotlib")
    np.full(3, np.nan).tofile("nan.bin")
    assert cause in refusal("sparse_unet", *arguments)


def test_the_unet_puts_a_scan_in_map_coordinates_on_its_grid(example):
    unet = example("sparse_unet")
    points, labels = unet.street_scene(points=2000)
    moved = unet.on_the_ground(points + np.array([450_000, 5_400_000, 300]))
    assert np.abs(moved[labels == 0, 2]).max() < 0.15
    assert np.abs(moved - points).max() < 2


def test_a_picture_that_cannot_be_finished_leaves_the_old_one(example, tmp_path, monkeypatch):
    figure = pytest.importorskip("matplotlib.figure")
    # The dollars would be read as a formula if the title were not plain text.
    arguments = np.eye(3), {r"a$\b$.bin": np.arange(3)}, tmp_path / "picture"
    example("sparse_unet").draw(*arguments)

    def fill_the_disk(self, path, **options):
        Path(path).write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(figure.Figure, "savefig", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        example("sparse_unet").draw(*arguments)
    assert [file.read_bytes()[:4] for file in tmp_path.iterdir()] == [b"\x89PNG"]
