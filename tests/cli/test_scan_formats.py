"""PLY, PCD and LAS files, which are written here by hand so that no library checks itself."""

import struct
import sys

import numpy as np
import pytest

import phikernels as phi
from phikernels.datasets import read_points

LIBRARIES = {"ply": "trimesh", "pcd": "pypcd4", "las": "laspy", "laz": "lazrs"}
# x, y, z, intensity, red, green and blue.
POINTS = np.array(
    [[1, 2, 0.5, 9, 255, 128, 0], [4, -3, 1.25, 7, 1, 2, 3], [0, 0, 0, 5, 0, 0, 9], [8, 8, 8, 0, 7, 7, 7]]
)
UTM = np.array([691_000, 5_334_000, 500, 0, 0, 0, 0])


def text(rows):
    return "".join(" ".join(map(str, row)) + "\n" for row in rows).encode()


def ply(encoding, faces=()):
    fields = ["float intensity", *(f"float {axis}" for axis in "xyz"), "uchar red", "uchar green", "uchar blue"]
    lines = ["ply", f"format {encoding} 1.0", "comment a scan", "element vertex 4", *(f"property {f}" for f in fields)]
    lines += [f"element face {len(faces)}", "property list uchar int vertex_indices", "end_header", ""]
    rows, order = [[p[3], *p[:3], *map(int, p[4:])] for p in POINTS.tolist()], ">" if "big" in encoding else "<"
    if encoding == "ascii":
        return "\n".join(lines).encode() + text(rows + [[len(face), *face] for face in faces])
    packed = [struct.pack(f"{order}4f3B", *row) for row in rows] + [struct.pack(f"{order}B3i", 3, *f) for f in faces]
    return "\n".join(lines).encode() + b"".join(packed)


def pcd(encoding, points=POINTS):
    """An organised cloud of 2 x 2 points, with PCL's padding and packed colours."""
    header = (
        f"# .PCD v0.7\nVERSION 0.7\nFIELDS x y z _ intensity rgb\nSIZE 4 4 4 1 4 4\n"
        f"TYPE F F F U F {'U' if encoding == 'ascii' else 'F'}\nCOUNT 1 1 1 4 1 1\n"
        f"WIDTH 2\nHEIGHT 2\nVIEWPOINT 0 0 0 1 0 0 0\nPOINTS 4\nDATA {encoding}\n"
    )
    rows = [[*p[:3], 0, 0, 0, 0, p[3], int.from_bytes(bytes([255, *map(int, p[4:])]))] for p in points.tolist()]
    return header.encode() + (text(rows) if encoding == "ascii" else b"".join(struct.pack("<3f4BfI", *r) for r in rows))


def las():
    """Version 1.2 and point format 2, in millimetres from a point in UTM coordinates."""
    header = struct.pack("<4s20x2B68xH2IBHI20x6d48x", b"LASF", 1, 2, 227, 227, 0, 2, 26, 4, *[0.001] * 3, *UTM[:3])
    return header + b"".join(struct.pack("<3iH6x3H", *map(int, [*p[:3] * 1000, *p[3:]])) for p in POINTS)


WITH_GAP = np.where((np.arange(4)[:, None] == 2) & (np.arange(7) < 3), np.nan, POINTS)
FILES = {
    "ascii.ply": (ply("ascii"), POINTS),
    "windows.PLY": (ply("ascii").replace(b"\n", b"\r\n"), POINTS),
    "little.ply": (ply("binary_little_endian"), POINTS),
    "big-mesh.ply": (ply("binary_big_endian", [(3, 1, 2)]), POINTS),
    "ascii-mesh.ply": (ply("ascii", [(3, 1, 2), (0, 1, 2, 3)]), POINTS),
    "ascii.pcd": (pcd("ascii", WITH_GAP), WITH_GAP),
    "windows.pcd": (pcd("ascii").replace(b"\n", b"\r\n"), POINTS),
    "spaced.pcd": (pcd("ascii").replace(b"\n", b" \n").replace(b".0 ", b".0\t"), POINTS),
    "binary.pcd": (pcd("binary", WITH_GAP), WITH_GAP),
    "utm.las": (las(), POINTS + UTM),
}
DAMAGED = {
    "cut-ascii.ply": (ply("ascii").rsplit(b"\n", 2)[0], "header gives 4 points, and it holds 3"),
    "cut-row.ply": (ply("ascii")[:-4], "truncated"),
    "cut.ply": (ply("binary_little_endian")[:-19], "truncated"),
    "no-z.ply": (ply("ascii").replace(b"float z", b"float w"), "'z'"),
    "cut-ascii.pcd": (pcd("ascii", POINTS[:3]), "header gives 4 points, and it holds 3"),
    "cut.pcd": (pcd("binary", POINTS[:3]), "header gives 4 points, and it holds 3"),
    "no-z.pcd": (pcd("ascii").replace(b"x y z", b"x y w"), "named x, y and z"),
    "cut.las": (las()[:-26], "truncated"),
    **{f"text.{suffix}": (b"1 2 3\n", f"not a .{suffix} file") for suffix in LIBRARIES},
}


@pytest.fixture
def written(tmp_path):
    def write(name, content):
        pytest.importorskip(LIBRARIES[name[-3:].lower()])
        (tmp_path / name).write_bytes(content)
        return tmp_path / name

    return write


@pytest.mark.parametrize("name", FILES)
def test_each_form_gives_the_same_points(written, name):
    content, expected = FILES[name]
    np.testing.assert_array_equal(read_points(written(name, content)), expected)


def test_compressed_files_give_the_same_points(written, tmp_path):
    pypcd4, laspy, laz = pytest.importorskip("pypcd4"), pytest.importorskip("laspy"), written("scan.laz", b"")
    laspy.read(written("scan.las", las())).write(laz)
    np.testing.assert_array_equal(read_points(laz), POINTS + UTM)
    pypcd4.PointCloud.from_xyzi_points(cloud := np.tile(POINTS[:, :4], (50, 1))).save(
        tmp_path / "scan.pcd", pypcd4.Encoding.BINARY_COMPRESSED
    )
    np.testing.assert_array_equal(read_points(tmp_path / "scan.pcd"), cloud)


@pytest.mark.parametrize("name", DAMAGED)
def test_a_damaged_file_gets_one_message_with_its_name_and_the_cause(mistake, written, name):
    content, cause = DAMAGED[name]
    message = mistake("demo", written(name, content))
    assert name in message and cause in message


@pytest.mark.parametrize(("options", "cause"), [({"columns": 4}, "has 7 values"), ({"dtype": "f4"}, "its own dtypes")])
def test_flags_that_contradict_the_file_are_refused(written, options, cause):
    with pytest.raises(phi.InvalidArgumentError, match=cause):
        read_points(written("scan.las", las()), **options)


@pytest.mark.parametrize("suffix", LIBRARIES)
def test_a_missing_library_is_named_with_its_extra(tmp_path, monkeypatch, suffix):
    for module in ("trimesh.exchange.ply", LIBRARIES[suffix]):
        monkeypatch.setitem(sys.modules, module, None)
    (tmp_path / f"scan.{suffix}").write_bytes(b"0")
    with pytest.raises(phi.InvalidArgumentError, match=r'pip install "\.\[scans\]"'):
        read_points(tmp_path / f"scan.{suffix}")
