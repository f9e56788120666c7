"""Reads a file of bare numbers, and judges from its content whether the assumed width and dtype are plausible."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from phikernels.errors import InvalidArgumentError

KITTI_WIDTH, NUSCENES_WIDTH = 4, 5
WIDTHS = range(3, 17)
# The dtypes that the content is tried as, by the names that advice gives them. The first is the default.
ELEMENTS: dict[str, np.dtype[Any]] = {name: np.dtype(name) for name in ("float32", "float64", ">f4", ">f8")}
# The sizes that a coordinate can have in any unit, and the share of coordinates that may be outside them.
SMALLEST, LARGEST, STRAY_SHARE = 1e-18, 1e12, 0.1
HALVES_SHARE = 0.4

SAMPLE_VALUES = 50_000
BINS = 8
# A width is believed if it has this share of the best width's evidence. A multiple of the true width can have somewhat
# more, since some scanners alternate between high and low beams.
ENOUGH_SHARE = 0.7
LEAST_EVIDENCE = 10.0


def element_type(dtype: DTypeLike) -> np.dtype[Any]:
    try:
        element = np.dtype(dtype.lower() if isinstance(dtype, str) else dtype)
    except (SyntaxError, TypeError, ValueError):
        element = np.dtype(object)
    if element.kind not in "iuf":
        raise InvalidArgumentError(f"dtype must be a NumPy type of real numbers, such as float64 or >f4; got {dtype!r}")
    return element


def read(file: Path, columns: int | None, element: np.dtype[Any] | None) -> tuple[NDArray[Any], str | None]:
    """Return the points, and a reason to doubt them if there is one. What the caller states is not doubted."""
    content = file.read_bytes()
    assumed = ELEMENTS["float32"] if element is None else element
    values = _values(content, assumed)
    apparent = columns or apparent_width(values)
    is_nuscenes = file.name.lower().endswith(".pcd.bin") and apparent != KITTI_WIDTH
    width = columns or (NUSCENES_WIDTH if is_nuscenes else KITTI_WIDTH)
    reading = f"rows of {width} {assumed} values"
    candidates = ELEMENTS if element is None else {str(element): element}
    if len(content) % (width * assumed.itemsize):
        advice = _advice(content, width, candidates)
        raise ValueError(f"it is truncated, or its {len(content):,} bytes are not {reading}; {advice}")
    points = values.reshape(-1, width)
    if apparent not in (None, width) or (element is None and not _are_coordinates(points)):
        return points, f"its content is implausible as {reading}; {_advice(content, width, candidates)}"
    return points, None


def flags(width: int, dtype: str = "float32") -> str:
    """Spell a width and a dtype for the command line and for Python."""
    if dtype == "float32":
        return f"--columns {width} (in Python, columns={width})"
    return f"--columns {width} --dtype '{dtype}' (in Python, columns={width}, dtype='{dtype}')"


def _advice(content: bytes, tried_width: int, candidates: dict[str, np.dtype[Any]]) -> str:
    for name, element in candidates.items():
        values = _values(content, element)
        width = apparent_width(values) or tried_width
        if _are_coordinates(values[: len(values) // width * width].reshape(-1, width)):
            if len(content) % (width * element.itemsize):
                break
            return f"it looks like rows of {width} {name} values, so try {flags(width, name)}"
    return "--columns and --dtype (in Python, columns= and dtype=) say what a raw file holds"


def _values(content: bytes, element: np.dtype[Any]) -> NDArray[Any]:
    return np.frombuffer(content, element, len(content) // element.itemsize)


def _are_coordinates(points: NDArray[Any]) -> bool:
    """Say whether the first three columns could be positions. Bytes read as the wrong dtype have arbitrary sizes."""
    with np.errstate(invalid="ignore"):
        sizes = np.abs(points[:, :3])
        strays = np.isfinite(sizes) & ((sizes > LARGEST) | ((sizes > 0) & (sizes < SMALLEST)))
    are_halves = _are_halves(points.ravel()) or _are_halves(points[:, :4].ravel())
    return int(strays.sum()) <= STRAY_SHARE * sizes.size and not are_halves


def _are_halves(values: NDArray[Any]) -> bool:
    """Say whether every other value is mostly zero, as the low halves of float64 numbers with few digits are."""
    with np.errstate(invalid="ignore"):
        pairs = values[: len(values) // 2 * 2].reshape(-1, 2) != 0
    used = int(pairs.any(axis=1).sum())
    return used > LEAST_EVIDENCE and int(pairs.sum(axis=0).min()) < HALVES_SHARE * used


def apparent_width(values: NDArray[Any]) -> int | None:
    """Return the length of a row in a flat run of values, or None if they do not show it.

    The columns of a scan have different distributions: heights are not spread as distances or intensities are. So a
    value's position, modulo the true width, predicts its size, and modulo a wrong width it predicts less. This holds
    for points in any order.
    """
    with np.errstate(invalid="ignore"):
        # Scanners record a missing return as zeros or NaN, and there may be a long run of them.
        positions = np.flatnonzero(np.isfinite(values) & (values != 0))[:SAMPLE_VALUES]
    if not len(positions):
        return None
    sample = values[positions]
    bins = np.searchsorted(np.sort(sample), sample) * BINS // len(sample)
    evidence = {width: _evidence(positions % width, bins, width) for width in WIDTHS}
    best = max(evidence.values())
    if best < LEAST_EVIDENCE:
        return None
    return next(width for width in WIDTHS if evidence[width] >= ENOUGH_SHARE * best)


def _evidence(columns: NDArray[Any], bins: NDArray[Any], width: int) -> float:
    """Return the log-likelihood ratio for each column having its own distribution, less twice what chance gives."""
    counts = np.bincount(columns * BINS + bins, minlength=width * BINS).reshape(width, BINS)
    independent = np.outer(counts.sum(axis=1), counts.sum(axis=0)) / len(bins)
    seen = counts > 0
    return float((counts[seen] * np.log(counts[seen] / independent[seen])).sum()) - (width - 1) * (BINS - 1)
