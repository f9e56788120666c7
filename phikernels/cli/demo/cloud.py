"""Makes any scan fit a voxel grid in float32."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from phikernels.errors import InvalidArgumentError

# Metres from the middle of the scan, along each axis. This far out, float32 still resolves a millimetre.
REACH = 10_000


class Cloud(NamedTuple):
    """The usable points, relative to the middle of the scan, and how many were left out."""

    xyz: NDArray[np.float32]
    not_finite: int
    too_far: int


def centred(points: NDArray[Any], source: str) -> Cloud:
    finite = points[np.isfinite(points[:, :3]).all(axis=1), :3].astype(np.float64)
    if not len(finite):
        raise InvalidArgumentError(f"{source} has no usable points: each has a NaN or infinite coordinate")
    with np.errstate(over="ignore"):
        # One of the points, so that some are always in reach; by the median, so that outliers do not move it.
        from_median = np.abs(finite - np.quantile(finite, 0.5, axis=0, method="lower")).max(axis=1)
        offsets = finite - finite[from_median.argmin()]
    near = offsets[np.abs(offsets).max(axis=1) <= REACH]
    return Cloud(near.astype(np.float32), len(points) - len(finite), len(finite) - len(near))
