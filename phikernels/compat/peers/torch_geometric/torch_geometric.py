"""Imports the installed PyG in place of this module, and adapts it."""

import importlib.util
import sys

import phikernels_pyg  # type: ignore[import-not-found]
from phikernels.compat import find_real

_spec = find_real(__name__)
if _spec is None or _spec.loader is None:
    raise ModuleNotFoundError(f"No module named {__name__!r}", name=__name__)
_real = sys.modules[__name__] = importlib.util.module_from_spec(_spec)
with phikernels_pyg.stand_ins_unnoticed():
    _spec.loader.exec_module(_real)
phikernels_pyg.adapt()
