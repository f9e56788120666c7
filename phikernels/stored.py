"""Lets the pickles of earlier releases open. They name classes and functions that have since moved or gone.

Nothing here is for programs to import, and nothing is loaded until a pickle asks for it.
"""

import functools
import importlib
import sys
import types
from importlib.machinery import ModuleSpec
from typing import Any

# For each module that is gone, the one that has its names now. Both are relative to `phikernels`.
MOVED = {
    **dict.fromkeys(["construction", "context", "devices", "entries", "geometry", "layouts"], ""),
    **dict.fromkeys(["listing", "metas", "settings"], ""),
    **{name: f"dispatcher.{name}" for name in ("explanations", "tracing", "transforms")},
    **dict.fromkeys(["testing.scans", "testing.scenes"], "testing"),
    **dict.fromkeys(["torch.indexes", "torch.operands"], "torch"),
}
RENAMED = {"Call": "TraceRecord"}
# Modules that have become packages, with the public names that they defined.
SPLIT = {"dispatcher": ("dispatch", "explain", "infer"), "tensors": ("Tensor", "tensor")}


def _find(module: str, name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    return getattr(importlib.import_module(f"phikernels.{module}".removesuffix(".")), RENAMED.get(name, name))


class _MovedModules:
    """The last import finder, which is asked only for a module that no other has found."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        package, _, module = name.partition(".")
        return ModuleSpec(name, self) if package == "phikernels" and module in MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: types.ModuleType) -> None:
        vars(module)["__getattr__"] = functools.partial(_find, MOVED[module.__name__.partition(".")[2]])


def install() -> None:
    sys.meta_path.append(_MovedModules())
    for package, names in SPLIT.items():
        vars(sys.modules[f"phikernels.{package}"]).update({name: _find("", name) for name in names})


class Origin:
    """Opens an entry of a sparse tensor's `indice_dict` from release 0.1."""

    def __new__(cls, sites: Any, grid: tuple[int, ...], kernel_size: list[int], window: dict[str, Any]) -> Any:
        windows = _find("torch.nn.windows", "Windows")(tuple(kernel_size), **window)
        return _find("torch.nn.windows", "Step")(sites, grid, windows, None)


class FoldedForward:
    """Stands for the `forward` of a module's class, in a model that release 0.2 folded."""

    module: Any

    def __init__(self, unused: None = None) -> None:
        pass

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return type(self.module).forward(self.module, *arguments, **keywords)

    # torch.export reads these two from the `forward` of the model that it is given.
    @property
    def __wrapped__(self) -> Any:
        return types.MethodType(type(self.module).forward, self.module)

    @property
    def __code__(self) -> Any:
        return self.__wrapped__.__code__
