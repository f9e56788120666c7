import io
import re
import warnings

import numpy as np
import pytest

import phikernels as phi
from phikernels.datasets import read_points, street_scene

pytestmark = pytest.mark.filterwarnings("error")

POINTS = np.arange(15.0).reshape(5, 3)
# x, y, z, intensity, ring, time and red, with the sensor at the origin.
_xyz, _random = street_scene(points=1200)[0] - np.float32([0, 0, 1.9]), np.random.default_rng(0)
_others = [_random.random(1200), np.arange(1200) % 32, np.linspace(0, 0.1, 1200), _random.integers(0, 256, 1200)]
SCAN = np.column_stack([_xyz, *_others]).astype(np.float32)
FOUR = SCAN[:, :4]


def npy(array):
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()


def npz(**arrays):
    buffer = io.BytesIO()
    np.savez_compressed(buffer, **arrays)
    return buffer.getvalue()


@pytest.fixture
def read(tmp_path):
    def write_and_read(name, content, **options):
        (tmp_path / name).write_bytes(content)
        return read_points(tmp_path / name, **options)

    return write_and_read


@pytest.mark.parametrize(
    ("name", "width"), [("000008.bin", 4), ("scan.raw", 4), ("LIDAR_TOP__1533.PCD.BIN", 5), ("converted.pcd.bin", 4)]
)
def test_kitti_and_nuscenes_scans_are_read_with_no_flag_and_no_warning(read, name, width):
    assert np.array_equal(read(name, SCAN[:, :width].tobytes()), SCAN[:, :width])


@pytest.mark.parametrize(
    "points",
    [
        FOUR * np.float32([1, 1, 1, 0]),
        FOUR * np.float32(1000),
        np.where(np.arange(1200)[:, None] % 5, np.float32(0), FOUR),
        np.where(np.arange(1200)[:, None] % 5, np.float32("nan"), FOUR),
        FOUR[np.argsort(FOUR[:, 2]).reshape(2, -1).T.ravel()],
    ],
    ids=["no-reflectance", "millimetres", "zeros-for-no-return", "nan-for-no-return", "alternating-beams"],
)
def test_an_unusual_scan_of_four_columns_gives_no_warning(read, points):
    assert np.array_equal(read("scan.bin", points.tobytes()), points, equal_nan=True)


def test_no_part_of_a_real_kitti_scan_gives_a_warning(read, data_dir):
    scan = read_points(data_dir / "kitti_000008.bin")
    for count in (3, 30, 300, 3000):
        for part in (scan[start : start + count] for start in range(0, len(scan), 1000)):
            assert np.array_equal(read("part.bin", part.tobytes()), part)


@pytest.mark.parametrize("scan", [SCAN, _random.permutation(SCAN), SCAN.round()], ids=["swept", "shuffled", "rounded"])
@pytest.mark.parametrize(
    ("width", "dtype"),
    [(3, "f4"), (5, "f4"), (6, "f4"), (7, "f4"), (3, "f8"), (4, "f8"), (5, "f8"), (4, ">f4"), (3, ">f8")],
)
def test_another_raw_layout_gives_a_warning_whose_advice_reads_it_rightly(read, scan, width, dtype):
    stored = scan[:, :width].astype(dtype)
    with pytest.warns(UserWarning, match="scan.bin may be misread: .* implausible") as caught:
        read("scan.bin", stored.tobytes())
    columns, advised = re.search(r"try --columns (\d+)(?: --dtype '(.+?)')?", str(caught[0].message)).groups()
    assert np.array_equal(read("scan.bin", stored.tobytes(), columns=int(columns), dtype=advised), stored)


def test_a_raw_file_that_is_not_whole_rows_is_refused_with_its_likely_width(read):
    with pytest.raises(phi.InvalidArgumentError, match=r"try --columns 3 \(in Python, columns=3\)"):
        read("scan.bin", SCAN[:-1, :3].tobytes())


def test_bytes_that_are_no_scan_give_a_warning(read):
    with pytest.warns(UserWarning, match="--columns and --dtype"):
        read("noise.bin", np.random.default_rng(0).bytes(16_000))


def test_the_demo_shows_the_warning_and_takes_the_flags(cli, tmp_path):
    SCAN[:, :3].astype(np.float64).tofile(tmp_path / "scan.bin")
    demo = "demo", tmp_path / "scan.bin", "--steps", 2
    with phi.options(backends=["reference"]):
        result = cli(*demo, "--columns", 3, "--dtype", "Float64")
        assert ("1,200 points" in result.stdout, result.stderr) == (True, "")
        with warnings.catch_warnings(action="always"):
            assert "try --columns 3 --dtype 'float64'" in cli(*demo, "--dtype", "float64").stderr


RECORDS = np.rec.fromarrays(FOUR.T[[3, 0, 1, 2]], dtype=[("intensity", "f4"), ("X", ">f4"), ("Y", "f4"), ("Z", "f4")])
FORMS = {
    "columns-first.npy": npy(FOUR.T),
    "batch-of-one.npy": npy(FOUR[None]),
    "batch-of-one-columns-first.npy": npy(FOUR.T[None]),
    "range-image.npy": npy(FOUR.reshape(16, 75, 4)),
    "range-image-columns-first.npy": npy(FOUR.T.reshape(4, 16, 75)),
    "records.npy": npy(RECORDS),
    "image-of-records.npy": npy(RECORDS.reshape(16, 75)),
    "misnamed.bin": npy(FOUR),
    "one.npz": npz(arr_0=FOUR),
    "several.npz": npz(labels=np.zeros(1200), points=FOUR),
}


@pytest.mark.parametrize("name", FORMS)
def test_an_array_of_any_usual_shape_gives_the_same_points(read, name):
    assert np.array_equal(read(name, FORMS[name]), FOUR)
    assert np.array_equal(read(name, FORMS[name], columns=4), FOUR)


def test_columns_settles_an_ambiguous_shape(read):
    assert np.array_equal(read("flat.npy", npy(FOUR.ravel()), columns=4), FOUR)
    assert np.array_equal(read("small.npy", npy(FOUR[:10].T), columns=4), FOUR[:10])
    assert np.array_equal(read("wide.npy", npy(FOUR[:20].T), columns=20), FOUR[:20].T)
    with pytest.warns(UserWarning, match="10 values for each point; --columns"):
        read("small.npy", npy(FOUR[:10].T))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"columns": 2}, "columns must be at least 3"),
        ({"columns": 7}, "is the 7 that --columns gives"),
        ({"dtype": "floaty"}, "dtype must be .* got 'floaty'"),
        ({"dtype": "float32"}, "states its own dtype, float64"),
    ],
)
def test_a_description_that_cannot_hold_is_refused(read, options, message):
    with pytest.raises(phi.InvalidArgumentError, match=message):
        read("scan.npy", npy(POINTS), **options)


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
    "scan.pcd": (b"VERSION .7", "must be a NumPy .npy or .npz file, or a raw .bin"),
    "cut.bin": (bytes(20), "truncated"),
    "cut.npy": (npy(POINTS)[:-1], "truncated"),
    "cut-header.npy": (npy(POINTS)[:20], "truncated"),
    "bad-header.npy": (npy(POINTS).replace(b"(5, 3)", b"(5, 3 "), "not a NumPy array"),
    "huge-header.npy": (npy(POINTS).replace(b"(5, 3), }" + b" " * 12, b"(5000000000000, 3), }"), "truncated"),
    "text.npy": (b"1 2 3\n4 5 6\n", "not a NumPy array"),
    "objects.npy": (npy(POINTS.astype(object)), "not a NumPy array of numbers"),
    "complex.npy": (npy(POINTS * 1j), "real numbers"),
    "flat.npy": (npy(POINTS.ravel()), "--columns"),
    "scalar.npy": (npy(1.0), "got []"),
    "plane.npy": (npy(POINTS[:, :2]), "got [5, 2]"),
    "volume.npy": (npy(np.zeros((20, 20, 20))), "got [20, 20, 20]"),
    "unnamed.npy": (npy(np.rec.fromarrays(POINTS.T)), "named x, y and z"),
    "two.npz": (npz(a=POINTS, b=POINTS), "it holds ['a', 'b']"),
    "cut.npz": (npz(a=POINTS)[:-9], "truncated"),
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
