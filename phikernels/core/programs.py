"""Runs a user's script or module in this process, as the `python` command would."""

import importlib.util
import os
import runpy
import sys
import types
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from phikernels.errors import InvalidArgumentError


class Program(NamedTuple):
    """A script, a folder with a `__main__.py`, or with `is_module` the name of a module."""

    name: str
    args: Sequence[str]
    is_module: bool

    def enter(self) -> None:
        """Give `sys.argv` and `sys.path` the values that the program expects, and raise if it does not exist."""
        name, path = self.name, Path(self.name)
        if not self.is_module and not os.path.isfile(path) and not os.path.isfile(path / "__main__.py"):
            hint = "; name the script itself, with no `python` before it" if name.startswith("python") else ""
            raise InvalidArgumentError(f"there is no file {name!r}{hint}")
        sys.argv = [name, *self.args]
        if not sys.flags.safe_path:
            # It replaces the entry that Python made for the command that is running.
            sys.path[0] = os.getcwd() if self.is_module else str(path.resolve().parent)
        package = name.partition(".")[0]
        if self.is_module and not (package and importlib.util.find_spec(package)):
            raise InvalidArgumentError(f"there is no module {name!r}")

    def run(self) -> None:
        """Run the program as `__main__`, after `enter`. Whatever it raises is passed on."""
        script = Path(self.name).absolute()
        if self.is_module:
            runpy.run_module(self.name, run_name="__main__", alter_sys=True)
        elif script.is_dir() or script.suffix in (".pyc", ".pyz", ".zip"):
            runpy.run_path(str(script), run_name="__main__")
        else:
            # runpy would give `__file__` and `sys.argv[0]` one value, and take the module away while its threads run.
            module = sys.modules["__main__"] = types.ModuleType("__main__")
            module.__file__ = str(script)
            exec(compile(script.read_bytes(), script, "exec"), vars(module))
