"""Reads LiDAR scans from files."""

import os
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from phikernels.core import attributes
from phikernels.datasets.scans import arrays, formats, raw
from phikernels.errors import InvalidArgumentError

SUFFIXES = (".npy", ".npz", ".bin", ".raw", *formats.READERS)
# The names under which an archive of several arrays may keep its points.
POINT_NAMES = ("points", "xyz")


def read_points(
    path: str | os.PathLike[str], *, columns: int | None = None, dtype: DTypeLike | None = None
) -> NDArray[np.floating[Any]]:
    """Read a scan as `[n, 3 or more]` points that start with x, y, z.

    The file is one of these:

    - A raw `.bin` or `.raw`. It is taken to hold little-endian float32 rows of four values as KITTI's do, or of five if
      it is named `.pcd.bin` as nuScenes' are. If its content does not rule out other layouts, it is refused unless
      `columns` and `dtype` say what it holds.
    - A NumPy `.npy`, or an `.npz` with one array or with one named `points` or `xyz`. With `k` values for each of `n`
      points, the shape is `[n, k]`, `[k, n]`, a range image or batch with `k` first or last, or records with the fields
      x, y and z. `columns` gives `k` where the shape leaves it in doubt, or the array is flat.
    - A `.ply`, `.pcd`, `.las` or `.laz`, with the extra `scans`. After x, y and z come the other fields of a PLY or PCD
      file, in its order, with PCD's packed colour as three columns, or a LAS file's intensity and any colours.

    The result is C-contiguous, in native byte order, and float32 unless the file needs float64. It keeps every row,
    those with NaN included.
    """
    file = Path(path)
    columns = None if columns is None else attributes.integer("columns", columns, 3)
    element = None if dtype is None else raw.element_type(dtype)
    try:
        points = _read(file, columns, element)
    except OSError as error:
        raise InvalidArgumentError(f"cannot read points from {file}: {error.strerror or error}") from error
    except ValueError as error:
        raise InvalidArgumentError(f"cannot read points from {file}: {error}") from error
    return np.array(points, np.float32 if np.can_cast(points.dtype, np.float32) else np.float64, order="C")


def _read(file: Path, columns: int | None, element: np.dtype[Any] | None) -> NDArray[Any]:
    with file.open("rb") as stream:
        start = stream.read(len(np.lib.format.MAGIC_PREFIX))
    suffix = file.suffix.lower()
    if suffix not in SUFFIXES:
        raise ValueError(f"its name must end in one of {', '.join(SUFFIXES)}")
    if not start:
        raise ValueError("the file is empty")
    if suffix in formats.READERS:
        if element is not None:
            raise ValueError("it states its own dtypes; --dtype is only for raw files")
        return arrays.from_fields(formats.read(file), columns)
    is_one_array = start == np.lib.format.MAGIC_PREFIX or suffix == ".npy"
    if not is_one_array and suffix != ".npz":
        return raw.read(file, columns, element)
    array = _load(file, is_one_array)
    if element is not None and element != array.dtype:
        raise ValueError(f"it states its own dtype, {array.dtype}; --dtype is only for raw files")
    return arrays.as_rows(array, columns)


def _load(file: Path, is_one_array: bool) -> NDArray[Any]:
    try:
        if is_one_array:
            # Mapped, so that a damaged header cannot make us allocate what the file does not hold.
            return np.lib.format.open_memmap(file, "r")
        with zipfile.ZipFile(file), np.load(file) as archive:
            names = [name for name in archive.files if name.lower() in POINT_NAMES] or archive.files
            if len(names) == 1:
                return np.asarray(archive[names[0]])
    except OSError:
        raise
    # NumPy parses the header as Python, so damage to it raises anything from TokenError to OverflowError.
    except Exception as error:
        raise ValueError(f"it is truncated, or is not a NumPy array of numbers ({error})") from error
    raise ValueError(f"it must hold one array, or one named {' or '.join(POINT_NAMES)}; it holds {names}")
