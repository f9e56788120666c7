"""Generates a street scan to try kernels on."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from phikernels.core import attributes

Floats: TypeAlias = NDArray[np.floating[Any]]

CLASSES = ("ground", "building", "car", "pole", "tree", "pedestrian")

# A spinning LiDAR on a car's roof. Lengths are in metres.
SENSOR = np.array([0.0, 0.0, 1.9])
BEAM_ELEVATIONS = np.radians(np.linspace(-19.0, 9.0, 64))
MAX_RANGE = 75.0
RANGE_NOISE = 0.015
# Rays enter foliage, and return from some depth within it.
FOLIAGE_DEPTH = 0.5


class Solid(NamedTuple):
    """A box with sides along the axes, or the ellipsoid inside that box."""

    label: str
    centre: tuple[float, float, float]
    size: tuple[float, float, float]
    is_round: bool = False


def street_scene(seed: int = 0, points: int = 60_000) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
    """Simulate a LiDAR sweep. Return float32 `[points, 3]` of x, y, z in metres, and each point's index in `CLASSES`.

    The street runs along x, and the ground is at z = 0. As in a real scan, points lie on surfaces, thin out with
    distance, and are missing behind objects.
    """
    rng = np.random.default_rng(attributes.integer("seed", seed, 0))
    points = attributes.integer("points", points, 0)
    solids, rays = list(_street(rng)), _rays(points)
    with np.errstate(divide="ignore", invalid="ignore"):
        ranges = np.where(rays[2] < 0, -SENSOR[2] / rays[2], np.inf)
        labels = np.zeros(len(ranges), np.int64)
        for solid in solids:
            found = _range_to(solid, rays)
            if solid.is_round:
                found += rng.exponential(FOLIAGE_DEPTH, len(found))
            nearer = found < ranges
            ranges[nearer], labels[nearer] = found[nearer], CLASSES.index(solid.label)
    kept = np.sort(rng.choice(np.flatnonzero(ranges < MAX_RANGE), points, replace=False))
    xyz = SENSOR + (rays[:, kept] * rng.normal(ranges[kept], RANGE_NOISE)).T
    return np.ascontiguousarray(xyz, np.float32), labels[kept]


def _street(rng: np.random.Generator) -> Iterator[Solid]:
    def along(gap: float, reach: float) -> Floats:
        return np.arange(-reach, reach, gap) + rng.uniform(0, gap / 3, math.ceil(2 * reach / gap))

    for side in (-1, 1):
        for x in along(20, 60):
            length, height = rng.uniform(11, 16), rng.uniform(6, 16)
            yield Solid("building", (x, side * rng.uniform(19, 23), height / 2), (length, 10, height))
        for x in rng.choice(along(7.5, 30), 5, replace=False):
            y = side * rng.uniform(3.2, 5.5)
            yield Solid("car", (x, y, 0.6), (4.4, 1.8, 0.7))
            yield Solid("car", (x - 0.2, y, 1.25), (2.4, 1.6, 0.6))
        for x in along(16, 32):
            yield Solid("pole", (x, side * 7.5, 3), (0.25, 0.25, 6))
        for x in along(14, 28):
            y, crown = side * rng.uniform(10, 11), rng.uniform(3, 4.5)
            yield Solid("tree", (x, y, 1.25), (0.4, 0.4, 2.5))
            yield Solid("tree", (x, y, 2 + crown / 2), (crown, crown, crown), is_round=True)
        for x in along(10, 20):
            yield Solid("pedestrian", (x, side * rng.uniform(8, 9), 0.875), (0.45, 0.55, 1.75))


def _rays(points: int) -> Floats:
    """Return unit vectors as `[3, rays]`, so many that those which meet the ground give `points` returns."""
    grounded = np.count_nonzero(np.sin(BEAM_ELEVATIONS) < -SENSOR[2] / MAX_RANGE)
    azimuths = np.linspace(0, 2 * np.pi, math.ceil(points / grounded), endpoint=False)
    up, around = (angles.ravel() for angles in np.meshgrid(BEAM_ELEVATIONS, azimuths))
    return np.stack([np.cos(up) * np.cos(around), np.cos(up) * np.sin(around), np.sin(up)])


def _range_to(solid: Solid, rays: Floats) -> Floats:
    """Return how far each ray travels before it meets the solid, or infinity."""
    # Scaled so that the solid is the cube or the ball of radius 1.
    radii = np.array(solid.size)[:, None] / 2
    start, step = (SENSOR - solid.centre)[:, None] / radii, rays / radii
    if solid.is_round:
        speed, approach = (step * step).sum(axis=0), -(start * step).sum(axis=0)
        middle, half = approach / speed, np.sqrt(approach**2 - speed * ((start * start).sum() - 1)) / speed
        entry, leave = middle - half, middle + half
    else:
        middle, half = -start / step, 1 / np.abs(step)
        entry, leave = (middle - half).max(axis=0), (middle + half).min(axis=0)
    return np.where((entry > 0) & (entry <= leave), entry, np.inf)
