"""The conformance kit, and point clouds to try kernels on. Nothing here needs pytest.

It may import the framework and `opdefs`, but not `torch`, `compat` or `cli`.
"""

from phikernels.testing.cases import Nondifferentiable
from phikernels.testing.conformance import checks
from phikernels.testing.scenes import read_points, street_scene

__all__ = ["Nondifferentiable", "checks", "read_points", "street_scene"]
