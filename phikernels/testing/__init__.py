"""The conformance kit, and point clouds to try kernels on. Nothing here needs pytest.

It may import the framework and `opdefs`, but not `torch`, `compat` or `cli`.
"""

from phikernels.datasets import read_points, street_scene
from phikernels.testing.cases import Nondifferentiable
from phikernels.testing.conformance import checks

__all__ = ["Nondifferentiable", "checks", "read_points", "street_scene"]
