"""Point clouds to try kernels on: scans read from files, and a generated street."""

from phikernels.datasets.scans import read_points
from phikernels.datasets.scenes import CLASSES, street_scene

__all__ = ["CLASSES", "read_points", "street_scene"]
