"""The built-in ops, one module for each family: the schema, the checks on arguments, and the link to the gradient op.

It holds no kernels. It may import the whole framework, but not `testing`, `torch` or a backend.
"""

import importlib
import pkgutil

from phikernels.registry.tables import registry

# A plugin may have used any other name before we did, and so keeps it.
FIRST_RELEASE = (
    *("add", "relu", "mode", "sequence_pool", "segment_softmax", "graph_send_recv", "graph_send_ue_recv"),
    *("sparse_conv3d", "sparse_conv3d_inverse", "sparse_maxpool"),
)
RESERVED_NAMES = {*FIRST_RELEASE, *(f"{name}_grad" for name in FIRST_RELEASE), "voxelize"}


def define_all() -> None:
    """Define every built-in op."""
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
    for op in registry.ops.values():
        op.is_built_in, op.gives_way = True, op.name not in RESERVED_NAMES
