"""Stands in for spconv, torch_scatter and other libraries, so that programs written for them run unedited.

`peers/` is not a package. It has a folder for each stand-in, which `install` puts on `sys.path`, with packages that
have the libraries' names. They arrange the layers and functions of `phikernels.torch` in the peers' module trees, and
hold the peers' quirks. This package may import the bridge and everything below it.
"""

import importlib
import importlib.machinery
import os
import sys
import warnings
from collections.abc import Iterable
from pathlib import Path

from phikernels.errors import InvalidArgumentError

__all__ = ["install"]

FOLDER = Path(__file__).resolve().parent / "peers"
STAND_INS = ("spconv", "torch_scatter", "torch_cluster", "torch_sparse", "torch_geometric")
# These have only a part of their library, so hiding an installed one would take functions away.
_PARTIAL = ("torch_cluster", "torch_sparse")
# This one adapts the installed library, and does not replace it.
_PYG = "torch_geometric"


def install(*only: str) -> None:
    """Put the stand-ins in place of their libraries, in this process and in those that it starts.

    `only` chooses among "spconv", "torch_scatter", "torch_cluster", "torch_sparse" and "torch_geometric". The default
    is all of them, except that an installed torch_cluster or torch_sparse stays in use. "torch_sparse" includes
    "torch_geometric", which does nothing if PyG is not installed. A later call adds to an earlier one.

    If the real library was imported first, this warns, because the names already taken from it do not change.
    """
    folders = [FOLDER / name for name in chosen(only)]
    for folder in folders:
        for marker in sorted(folder.glob("*/__init__.py")):
            _forget_real(marker.parent.name, marker)
    sys.path[:] = _with_first(folders, sys.path)
    inherited = os.environ.get("PYTHONPATH")
    os.environ["PYTHONPATH"] = os.pathsep.join(_with_first(folders, inherited.split(os.pathsep) if inherited else []))
    if FOLDER / _PYG in folders and _PYG in sys.modules:
        importlib.import_module("phikernels_pyg").adapt()


def chosen(only: Iterable[str]) -> list[str]:
    """Return the stand-ins that `install(*only)` puts in place."""
    names = list(only) or [name for name in STAND_INS if name not in _PARTIAL or not find_real(name)]
    for name in names:
        if name not in STAND_INS:
            raise InvalidArgumentError(f"there is no stand-in {name!r}; choose among {', '.join(STAND_INS)}")
    adapts_pyg = (_PYG in names or "torch_sparse" in names) and find_real(_PYG) is not None
    return [name for name in STAND_INS if (adapts_pyg if name == _PYG else name in names)]


def find_real(package: str) -> importlib.machinery.ModuleSpec | None:
    """Find a top-level package as `import` would if there were no stand-ins."""
    others = [entry for entry in sys.path if Path(entry).parent != FOLDER]
    for finder in sys.meta_path:
        spec = finder.find_spec(package, others if finder is importlib.machinery.PathFinder else None)
        # A folder that merely has the name, such as a clone of the library, has no origin.
        if spec and spec.origin and not Path(spec.origin).is_relative_to(FOLDER):
            return spec
    return None


def _with_first(folders: list[Path], path: list[str]) -> list[str]:
    return list(dict.fromkeys([*map(str, folders), *path]))


def _forget_real(package: str, ours: Path) -> None:
    module = sys.modules.get(package)
    origin = getattr(module, "__file__", None)
    if origin == str(ours):
        return
    if module is not None:
        warnings.warn(
            f"{package} was already imported (from {origin}) before phikernels.compat.install(). Later imports get "
            "phikernels' version, but the modules that imported it earlier keep the other one. Call install() first, "
            "or run the program with `python -m phikernels.compat`.",
            RuntimeWarning,
            stacklevel=3,
        )
    for name in [name for name in sys.modules if name.partition(".")[0] == package]:
        del sys.modules[name]
