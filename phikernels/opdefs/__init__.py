"""The built-in ops, one module for each family: the schema, the checks on arguments, and the link to the gradient op.

It holds no kernels. It may import the whole framework, but not `testing`, `torch` or a backend.
"""

import importlib
import pkgutil

from phikernels.registry.tables import registry


def define_all() -> None:
    """Define every built-in op."""
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
    for op in registry.ops.values():
        op.is_built_in = True
