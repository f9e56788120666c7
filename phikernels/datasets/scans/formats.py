"""Reads the formats that name their fields, each through a library of the extra `scans`."""

import importlib
import io
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from phikernels.datasets.scans.arrays import fields_of

Fields = dict[str, NDArray[Any]]
COLOURS = ("red", "green", "blue")
# What pypcd4 calls the fields named `_`, with which PCL pads a point.
PCD_PADDING = "#"


def _ply(library: Any, stream: BinaryIO) -> tuple[Fields, int]:
    # The textures of a mesh are other files, which are not opened.
    loaded = library.load_ply(stream, fix_texture=False, skip_materials=True)
    vertex = loaded["metadata"]["_ply_raw"]["vertex"]
    if not vertex["length"]:
        return dict.fromkeys("xyz", np.empty(0)), 0
    scalars = {name: kind for name, kind in vertex["properties"].items() if "," not in kind}
    # If a line of text is too short, a field is an array of objects, which this cast refuses.
    fields = {name: np.ravel(vertex["data"][name]).astype(kind, casting="equiv") for name, kind in scalars.items()}
    return fields, vertex["length"]


def _pcd(library: Any, stream: BinaryIO) -> tuple[Fields, int]:
    header, marker, text = stream.read().partition(b"DATA ascii")
    # pypcd4 takes only single spaces between values, and some programs write tabs or end each line with a space.
    text = b"\n".join(b" ".join(line.split()) for line in text.splitlines())
    cloud = library.PointCloud.from_fileobj(io.BytesIO(header + marker + text))
    fields: Fields = {}
    for name, field in fields_of(cloud.pc_data).items():
        if name in ("rgb", "rgba") and field.itemsize == 4:
            # PCL packs the colours into the bits of one number.
            fields |= {colour: (field.view("u4") >> 16 - 8 * at).astype("u1") for at, colour in enumerate(COLOURS)}
        elif not name.startswith(PCD_PADDING):
            fields[name] = field
    return fields, cloud.metadata.points


def _las(library: Any, stream: BinaryIO) -> tuple[Fields, int]:
    with library.open(stream, closefd=False) as reader:
        count, scan = reader.header.point_count, reader.read()
    colours = COLOURS if "red" in scan.point_format.dimension_names else ()
    return {name: np.asarray(scan[name]) for name in ("x", "y", "z", "intensity", *colours)}, count


# For each suffix: the reader, which also returns the header's count of points, and the modules that it needs.
READERS: dict[str, tuple[Callable[[Any, BinaryIO], tuple[Fields, int]], tuple[str, ...]]] = {
    ".ply": (_ply, ("trimesh.exchange.ply",)),
    ".pcd": (_pcd, ("pypcd4",)),
    ".las": (_las, ("laspy",)),
    ".laz": (_las, ("laspy", "lazrs")),
}


def read(file: Path) -> Fields:
    suffix = file.suffix.lower()
    reader, modules = READERS[suffix]
    try:
        library, *_ = map(importlib.import_module, modules)
    except ImportError as error:
        raise ValueError(
            f'{suffix} files need the extra "scans" ({error}); in a clone of phikernels, run: pip install ".[scans]"'
        ) from error
    with file.open("rb") as stream:
        try:
            fields, count = reader(library, stream)
        # The libraries report damage with whatever error their parsing meets first.
        except Exception as error:
            cause = " ".join(f"{type(error).__name__}: {error}".split())
            raise ValueError(f"it is truncated, or is not a {suffix} file of points ({cause})") from error
    if wrong := [len(field) for field in fields.values() if len(field) != count]:
        raise ValueError(f"it is truncated or damaged: its header gives {count:,} points, and it holds {wrong[0]:,}")
    return fields
