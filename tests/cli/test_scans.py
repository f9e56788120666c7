import io
import re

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
def test_kitti_and_nuscenes_scans_are_read_with_no_flag(read, name, width):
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
def test_an_unusual_scan_of_four_columns_needs_no_flag(read, points):
    assert np.array_equal(read("scan.bin", points.tobytes()), points, equal_nan=True)


def test_no_part_of_a_real_kitti_scan_needs_a_flag(read, data_dir):
    scan = read_points(data_dir / "kitti_000008.bin")
    for count in (3, 30, 300, 3000):
        for part in (scan[start : start + count] for start in range(0, len(scan), 1000)):
            assert np.array_equal(read("part.bin", part.tobytes()), part)


@pytest.mark.parametrize("scan", [SCAN, _random.permutation(SCAN), SCAN.round()], ids=["swept", "shuffled", "rounded"])
@pytest.mark.parametrize(
    ("width", "dtype"),
    [*((n, "f4") for n in (3, 5, 6, 7)), (3, "f8"), (4, "f8"), (5, "f8"), (4, ">f4"), (3, ">f8")],
)
def test_another_raw_layout_is_refused_with_advice_that_reads_it_rightly(read, scan, width, dtype):
    stored = scan[:, :width].astype(dtype)
    with pytest.raises(phi.InvalidArgumentError, match=r"scan.bin: it does not record its layout") as caught:
        read("scan.bin", stored.tobytes())
    columns, advised = re.search(r"give --columns (\d+)(?: --dtype '(.+?)')?", str(caught.value)).groups()
    assert np.array_equal(read("scan.bin", stored.tobytes(), columns=int(columns), dtype=advised), stored)


ONES, NORMALS = np.ones((1200, 1)), _random.normal(0, 0.5, (1200, 3))
OTHER_ROWS = {
    "padded-xyzi": np.c_[_xyz, ONES, SCAN[:, 3], 0 * _xyz],
    "padded-with-zeros": np.c_[FOUR, 0 * FOUR],
    "normals": np.c_[FOUR, NORMALS, SCAN[:, 3]],
    "padded-normals": np.c_[_xyz, ONES, NORMALS, 0 * ONES, FOUR[:, 3:], 0 * _xyz],
    "colours": np.c_[_xyz, _random.integers(256, size=(1200, 3))],
    "unit-cube": _random.random((1200, 3)),
    "unit-cube-with-colours": _random.random((1200, 6)),
    "features": np.c_[FOUR, _random.random((1200, 16))],
}


@pytest.mark.parametrize("count", [1200, 20])
@pytest.mark.parametrize("name", ["scan.bin", "scan.pcd.bin"])
@pytest.mark.parametrize("rows", OTHER_ROWS)
def test_rows_of_another_length_are_never_cut_as_kitti_or_nuscenes(read, rows, name, count):
    stored = OTHER_ROWS[rows][:count].astype(np.float32)
    with pytest.raises(phi.InvalidArgumentError, match="--columns"):
        read(name, stored.tobytes())
    assert np.array_equal(read(name, stored.tobytes(), columns=stored.shape[1]), stored)


@pytest.mark.parametrize(
    "stored",
    [np.c_[FOUR, 0 * FOUR, 0 * FOUR], np.c_[FOUR, FOUR + np.float32([0.05, 0, 0, 0])], FOUR.astype(np.float16)],
    ids=["padded to 12", "two returns", "float16"],
)
def test_rows_that_look_like_kittis_in_part_are_refused(read, stored):
    with pytest.raises(phi.InvalidArgumentError, match="--columns"):
        read("scan.bin", stored.tobytes())


def test_a_raw_file_that_is_not_whole_rows_is_refused_with_its_likely_width(read):
    with pytest.raises(phi.InvalidArgumentError, match=r"give --columns 3 \(in Python, columns=3\)"):
        read("scan.bin", SCAN[:-1, :3].tobytes())


def test_bytes_that_are_no_scan_are_refused(read):
    with pytest.raises(phi.InvalidArgumentError, match="--columns and --dtype"):
        read("noise.bin", np.random.default_rng(0).bytes(16_000))


def test_the_demo_refuses_a_doubtful_file_and_takes_the_flags(cli, mistake, tmp_path):
    SCAN[:, :3].astype(np.float64).tofile(tmp_path / "scan.bin")
    demo = "demo", tmp_path / "scan.bin", "--steps", 2
    with phi.options(backends=["reference"]):
        result = cli(*demo, "--columns", 3, "--dtype", "Float64")
        assert ("1,200 points" in result.stdout, result.stderr) == (True, "")
    assert "give --columns 3 --dtype 'float64'" in mistake(*demo, "--dtype", "float64")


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
    batch = FOUR.reshape(8, 150, 4).transpose(0, 2, 1)
    assert np.array_equal(read("batch.npy", npy(batch), columns=4), FOUR)
    for doubtful in (FOUR[:10].T, FOUR[:6].T, batch, np.tile(FOUR, 5).T, FOUR[:, :2].T, FOUR.T.reshape(4, 100, 12)):
        with pytest.raises(phi.InvalidArgumentError, match=r"not clear which axis .* --columns"):
            read("doubtful.npy", npy(doubtful))
    for shape in ((4, 9, 100), (200, 64)):
        with pytest.raises(phi.InvalidArgumentError, match="not clear which axis"):
            read("doubtful.npy", npy(np.ones(shape)))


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
    "scan.e57": (b"ASTM-E57", "must end in one of .npy, .npz, .bin"),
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
