import io

import numpy as np
import pytest

import phikernels as phi
from phikernels.testing.scenes import CLASSES, read_points, street_scene

POINTS = np.arange(15.0).reshape(5, 3)


def npy(array):
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()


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


@pytest.mark.parametrize(
    ("stored", "read"),
    [("<f4", "f4"), (">f4", "f4"), ("<f2", "f4"), ("<f8", "f8"), (">f8", "f8"), ("<i2", "f4"), (">i4", "f8")],
)
@pytest.mark.parametrize("order", ["C", "F"])
def test_any_real_array_is_read_as_packed_native_floats(tmp_path, stored, read, order):
    (tmp_path / "SCAN.NPY").write_bytes(npy(POINTS.astype(stored, order=order)))
    points = read_points(str(tmp_path / "SCAN.NPY"))
    assert (type(points), points.dtype, points.flags.carray) == (np.ndarray, np.dtype(read), True)
    assert np.array_equal(points, POINTS)


def test_a_kitti_file_has_four_columns(tmp_path):
    np.arange(8, dtype="<f4").tofile(tmp_path / "scan.Bin")
    assert read_points(tmp_path / "scan.Bin").tolist() == [[0, 1, 2, 3], [4, 5, 6, 7]]


BAD_FILES = {
    "missing.npy": (None, "No such file"),
    "empty.npy": (b"", "is empty"),
    "empty.bin": (b"", "is empty"),
    "scan.pcd": (b"VERSION .7", "must be a .npy file, or a KITTI .bin file"),
    "cut.bin": (bytes(20), "truncated"),
    "cut.npy": (npy(POINTS)[:-1], "truncated"),
    "cut-header.npy": (npy(POINTS)[:20], "truncated"),
    "bad-header.npy": (npy(POINTS).replace(b"(5, 3)", b"(5, 3 "), "not a NumPy array"),
    "huge-header.npy": (npy(POINTS).replace(b"(5, 3), }" + b" " * 12, b"(5000000000000, 3), }"), "truncated"),
    "text.npy": (b"1 2 3\n4 5 6\n", "not a NumPy array"),
    "objects.npy": (npy(POINTS.astype(object)), "not a NumPy array of numbers"),
    "complex.npy": (npy(POINTS * 1j), "real numbers"),
    "flat.npy": (npy(POINTS.ravel()), "got [15]"),
    "scalar.npy": (npy(1.0), "got []"),
    "plane.npy": (npy(POINTS[:, :2]), "got [5, 2]"),
    "batch.npy": (npy(POINTS[None]), "got [1, 5, 3]"),
    "transposed.npy": (npy(np.zeros((3, 100))), "transpose it"),
    "none.npy": (npy(POINTS[:0]), "no points"),
    "nan.npy": (npy(POINTS * np.nan), "no usable points"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file_gets_one_message_with_its_name_and_the_cause(mistake, tmp_path, name):
    content, cause = BAD_FILES[name]
    if content is not None:
        (tmp_path / name).write_bytes(content)
    message = mistake("demo", tmp_path / name)
    assert name in message
    assert cause in message


def test_a_folder_is_not_a_point_file(mistake, tmp_path):
    (tmp_path / "scans.npy").mkdir()
    assert "Is a directory" in mistake("demo", tmp_path / "scans.npy")
