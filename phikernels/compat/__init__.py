"""Stands in for spconv and torch_scatter, so that programs written for them run unedited.

`peers/` is a folder of packages with those libraries' names, and is not a package itself. They arrange the layers and
functions of `phikernels.torch` in the peers' module trees, and hold the peers' quirks. This package may import the
bridge and everything below it.
"""

import os
import sys
import warnings
from pathlib import Path

__all__ = ["install"]

_FOLDER = Path(__file__).resolve().parent / "peers"


def install() -> None:
    """Make `import spconv` and `import torch_scatter` give our packages, in this process and in those that it starts.

    If the real library was imported first, this warns, because the names already taken from it do not change.
    """
    for marker in sorted(_FOLDER.glob("*/__init__.py")):
        _forget_real(marker.parent.name, marker)
    sys.path[:] = _with_folder_first(sys.path)
    inherited = os.environ.get("PYTHONPATH")
    os.environ["PYTHONPATH"] = os.pathsep.join(_with_folder_first(inherited.split(os.pathsep) if inherited else []))


def _with_folder_first(path: list[str]) -> list[str]:
    return [str(_FOLDER), *(entry for entry in path if entry != str(_FOLDER))]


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
