"""Lets PyG take our `SparseTensor`, although it believes that torch_sparse is missing.

PyG then has classes of its own under torch_sparse's names, whose methods only raise. Ours become their subclasses, and
calling one of them makes one of ours. TorchScript passes over static methods, so it still compiles PyG's alone.
"""

from collections.abc import Callable
from typing import Any

import torch_sparse  # type: ignore[import-not-found]
from torch_geometric import typing

from phikernels.torch.reductions.scripting import scripted_as

FUNCTIONS = ("cat", "fill_diag", "masked_select_nnz", "matmul", "mul", "set_diag", "sum")


def _adopt(placeholder: Any, ours: Any) -> None:
    def __new__(cls: Any, *arguments: Any, **keywords: Any) -> Any:
        return object.__new__(ours if cls is placeholder else cls)

    ours.__bases__ = (placeholder,)
    placeholder.__new__ = staticmethod(__new__)
    for name, member in vars(ours).items():
        if isinstance(member, classmethod):
            _add_static(placeholder, name, getattr(ours, name))


def _add_static(owner: Any, name: str, function: Callable[..., Any]) -> None:
    # TorchScript would look for the class's type names in the annotations and the globals of `function`.
    def call(*arguments: Any, **keywords: Any) -> Any:
        return function(*arguments, **keywords)

    call.__name__ = name
    setattr(owner, name, staticmethod(scripted_as(getattr(owner, name), call) if hasattr(owner, name) else call))


def apply() -> None:
    # Before 2.3, PyG has no such classes. If it found the real library first, that one stays in use.
    if getattr(typing, "WITH_TORCH_SPARSE", True):
        return
    for name in ("SparseStorage", "SparseTensor"):
        if hasattr(typing, name):
            _adopt(getattr(typing, name), getattr(torch_sparse, name))
    for name in FUNCTIONS:
        _add_static(typing.torch_sparse, name, getattr(torch_sparse, name))
