"""Adapts the installed PyG: fused message passing, searches among points, and our `SparseTensor`."""

import contextlib
import functools
import importlib
import importlib.util
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

from phikernels.compat import FOLDER

# The adapters rely on PyG's private functions. Add a version once PyG's own tests pass with it.
TESTED_VERSIONS = ("2.8.1",)


def _is_ours(package: str) -> bool:
    spec = importlib.util.find_spec(package)
    return bool(spec and spec.origin and Path(spec.origin).is_relative_to(FOLDER))


@contextlib.contextmanager
def stand_ins_unnoticed() -> Iterator[None]:
    """Keep PyG, while it is imported, from taking the paths that need the whole of torch_sparse."""
    if _is_ours("torch_cluster"):
        warnings.filterwarnings("ignore", "'torch-cluster' is no longer necessary", DeprecationWarning)
    if not _is_ours("torch_sparse"):
        yield
        return
    # This makes `import torch_sparse` fail.
    stand_in, sys.modules["torch_sparse"] = importlib.import_module("torch_sparse"), None  # type: ignore[assignment]
    try:
        yield
    finally:
        sys.modules["torch_sparse"] = stand_in


def adapt() -> None:
    """Adapt PyG, which has been imported. A second call changes nothing."""
    for adapter in _adapters():
        _apply(adapter)


def _adapters() -> Iterator[str]:
    if _is_ours("torch_sparse"):
        yield "sparse"
    if sys.modules["torch_geometric"].__version__ in TESTED_VERSIONS:
        yield from ("scripting", "fusion", "searches")


@functools.cache
def _apply(adapter: str) -> None:
    importlib.import_module(f"{__name__}.{adapter}").apply()
