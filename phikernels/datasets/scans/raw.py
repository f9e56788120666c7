"""Reads a file of bare numbers, which does not record its layout.

KITTI's and nuScenes' layouts are assumed only if the content rules out the others. The content never chooses another
layout: it only makes the advice in a refusal.
"""

import math
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from phikernels.errors import InvalidArgumentError

KITTI_WIDTH, NUSCENES_WIDTH = 4, 5
WIDTHS = range(3, 17)
# Rows that are cut at a wrong width repeat their pattern, with a period that is a multiple of one of these.
PERIODS = (2, 3, 4, 5, 7, 11, 13)
# The dtypes that advice may give, by name. The first is the default.
ELEMENTS: dict[str, np.dtype[Any]] = {name: np.dtype(name) for name in ("float32", "float64", ">f4", ">f8")}
# The sizes that a coordinate can have in any unit, and the share of coordinates that may be outside them.
SMALLEST, LARGEST, STRAY_SHARE = 1e-18, 1e12, 0.1
HALVES_SHARE = 0.4
# Two samples differ if their distribution functions are this far apart, and farther than CHANCE / sqrt(size).
DISTANCE, CHANCE = 0.3, 1.7
# A difference that leads to accepting a file must be farther from chance than one that leads to refusing it.
SURE = 2.5
SAMPLE_ROWS = 20_000
# In fewer rows, two distributions may look alike by chance.
MANY_ROWS = 500


def element_type(dtype: DTypeLike) -> np.dtype[Any]:
    try:
        element = np.dtype(dtype.lower() if isinstance(dtype, str) else dtype)
    except (SyntaxError, TypeError, ValueError):
        element = np.dtype(object)
    if element.kind not in "iuf":
        raise InvalidArgumentError(f"dtype must be a NumPy type of real numbers, such as float64 or >f4; got {dtype!r}")
    return element


def read(file: Path, columns: int | None, element: np.dtype[Any] | None) -> NDArray[Any]:
    """Return the points. What the caller states is not doubted."""
    content, assumed = file.read_bytes(), ELEMENTS["float32"] if element is None else element
    usual = [NUSCENES_WIDTH, KITTI_WIDTH] if file.name.lower().endswith(".pcd.bin") else [KITTI_WIDTH]
    widths = [columns] if columns else usual
    for width in widths:
        points = _rows(content, assumed, width)
        is_whole = points.nbytes == len(content)
        if is_whole and (element is not None or _are_coordinates(points)) and (columns or _has_its_width(points)):
            return points
    reading = f"rows of {widths[0]} {assumed} values"
    if len(content) % (widths[0] * assumed.itemsize):
        raise ValueError(
            f"it is truncated, or its {len(content):,} bytes are not {reading}; {advice(content, element)}"
        )
    raise ValueError(f"it does not record its layout, and it may not be {reading}; {advice(content, element)}")


def advice(content: bytes, stated: np.dtype[Any] | None) -> str:
    """Name the flags that say what `content` holds, with the values that fit it, if any do."""
    for name, element in ELEMENTS.items() if stated is None else [(str(stated), stated)]:
        for width in WIDTHS:
            points = _rows(content, element, width)
            if points.nbytes == len(content) and _are_coordinates(points) and not _has_period(points):
                flags, keywords = f"--columns {width}", f"columns={width}"
                if name != "float32":
                    flags, keywords = f"{flags} --dtype '{name}'", f"{keywords}, dtype='{name}'"
                return f"if it is rows of {width} {name} values, give {flags} (in Python, {keywords})"
    return "say what it holds with --columns and --dtype (in Python, columns= and dtype=)"


def _rows(content: bytes, element: np.dtype[Any], width: int) -> NDArray[Any]:
    return np.frombuffer(content, element, len(content) // (width * element.itemsize) * width).reshape(-1, width)


def _are_coordinates(points: NDArray[Any]) -> bool:
    """Say whether the first three columns could be positions. Bytes read as the wrong dtype have arbitrary sizes."""
    with np.errstate(invalid="ignore"):
        sizes = np.abs(points[:SAMPLE_ROWS, :3].astype(np.float64))
        strays = np.isfinite(sizes) & ((sizes > LARGEST) | ((sizes > 0) & (sizes < SMALLEST)))
    # In rows of odd length the halves change places from row to row. Later columns may be padding.
    are_halves = _are_halves(points[:SAMPLE_ROWS, : None if points.shape[1] % 2 else 4].ravel())
    return int(strays.sum()) <= STRAY_SHARE * sizes.size and not are_halves and not _are_packed(points)


def _are_halves(values: NDArray[Any]) -> bool:
    """Say whether every other value is mostly zero, as the low halves of float64 numbers with few digits are."""
    with np.errstate(invalid="ignore"):
        pairs = values[: len(values) // 2 * 2].reshape(-1, 2) != 0
    used = int(pairs.any(axis=1).sum())
    return used > 10 and int(pairs.sum(axis=0).min()) < HALVES_SHARE * used


def _has_its_width(points: NDArray[Any]) -> bool:
    """Say whether the values rule out every other length of row.

    If the true length is a multiple of this one, some rows are unlike the others. If it is any other, the true columns
    are dealt out among these, so that each column after z is distributed as one of the coordinates is.
    """
    if not any(points.size % other == 0 for other in WIDTHS if points.shape[1] != other < points.size):
        return True
    columns = points[_returns(points)].T
    # KITTI's reflectance is from 0 to 1, and nuScenes' ring is a whole number. These show even in a few points.
    marks: tuple[Any, ...] = ((columns >= 0) & (columns <= 1)).all(axis=1), (columns == np.floor(columns)).all(axis=1)
    has_mark = any(mark[3:].any() and not mark[:3].all() for mark in marks)
    has_own_column = any(all(_differ(extra, axis, SURE) for axis in columns[:3]) for extra in columns[3:])
    return (has_mark or has_own_column) and not _has_period(points)


def _are_packed(points: NDArray[Any]) -> bool:
    """Say whether the columns repeat after two, as they do where two float16 numbers were read as one float32."""
    if points.shape[1] < 4 or points.shape[1] % 2 or len(points) < MANY_ROWS or points.itemsize != 4:
        return False
    x, y, z, fourth = points[:SAMPLE_ROWS, :4].T
    return _differ(x, y) and not _differ(x, z) and not _differ(y, fourth)


def _comes_in_pairs(points: NDArray[Any]) -> bool:
    """Say whether every other step from a point to the next is unlike the rest, as where a row has two returns."""
    rows = _returns(points)
    rows = rows[:-1][np.diff(rows) == 1]
    with np.errstate(all="ignore"):
        steps = np.linalg.norm(points[rows + 1, :3].astype(np.float64) - points[rows, :3], axis=1)
    return len(points) % 2 == 0 and len(rows) >= MANY_ROWS and _differ(steps[rows % 2 == 0], steps[rows % 2 == 1], SURE)


def _has_period(points: NDArray[Any]) -> bool:
    """Say whether x or y depends on a row's number modulo some period. z may, since a scanner's beams take turns."""
    rows = _returns(points)
    for period in (each for each in PERIODS if len(points) % each == 0):
        for is_chosen in (rows % period == phase for phase in range(period)):
            chosen, others = points[rows[is_chosen]], points[rows[~is_chosen]]
            is_padding = len(others) == 0 < len(chosen) and period * points.shape[1] in WIDTHS
            if is_padding or any(_differ(chosen[:, axis], others[:, axis]) for axis in (0, 1)):
                return True
    return _comes_in_pairs(points)


def _returns(points: NDArray[Any]) -> NDArray[np.intp]:
    """Number the first rows that hold a point. Scanners record a missing return as zeros or NaN."""
    with np.errstate(invalid="ignore"):
        xyz = points[:, :3]
        return np.flatnonzero((np.isfinite(xyz) & (xyz != 0)).any(axis=1))[:SAMPLE_ROWS]


def _differ(first: NDArray[Any], second: NDArray[Any], chance: float = CHANCE) -> bool:
    """Say whether two samples have clearly different distributions, by the Kolmogorov-Smirnov distance."""
    if not (size := min(len(first), len(second))):
        return False
    both = np.concatenate([first, second])
    below_first, below_second = (np.searchsorted(np.sort(each), both) / len(each) for each in (first, second))
    return bool(np.abs(below_first - below_second).max() > max(DISTANCE, chance / math.sqrt(size)))
