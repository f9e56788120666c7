"""Stands in for torch_cluster 1.6, with the ops for neighbours, farthest points and grid clusters.

Where torch_cluster leaves a result open, this fixes it: a limit on neighbours keeps the nearest, and ties go to the
lowest row. Where it returns a wrong one, as for an unsorted batch or a point outside the grid, this raises.

TorchScript compiles every function here, so they call the ops as `torch.ops.phikernels`. As in torch_cluster, the
names `fps`, `knn`, `nearest` and `radius` are functions, which hide the modules of those names.
"""

from phikernels.compat.absent import explain_missing_modules, missing_names, refusing
from phikernels.torch.reductions.scripting import cuda_version as _cuda_version

from . import _operators, typing  # noqa: F401
from .fps import fps
from .grid import grid_cluster
from .knn import knn, knn_graph
from .nearest import nearest
from .radius import radius, radius_graph

_REASON = "phikernels has only the searches among points; install torch_cluster itself for the functions on graphs"

graclus_cluster = refusing(f"{__name__}.graclus_cluster", _REASON)
neighbor_sampler = refusing(f"{__name__}.neighbor_sampler", _REASON)
random_walk = refusing(f"{__name__}.random_walk", _REASON)

__version__ = "1.6.3"
__all__ = [
    "__version__",
    "fps",
    "graclus_cluster",
    "grid_cluster",
    "knn",
    "knn_graph",
    "nearest",
    "neighbor_sampler",
    "radius",
    "radius_graph",
    "random_walk",
]

cuda_version = _cuda_version()
# The stand-in for PyG imports this package under its full name, and the real library may then define the operators.
if __name__ == "torch_cluster":
    _operators.define_all()

__getattr__ = missing_names(__name__)
explain_missing_modules(
    __name__,
    {f"{__name__}.{module}": _REASON for module in ("graclus", "rw", "sampler")}
    | {f"{__name__}.testing": "it serves only that library's own tests"},
)
