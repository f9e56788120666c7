"""Has TorchScript compile PyG as if there were no torch_scatter, so that a scripted layer needs only torch."""

import types
from collections.abc import Callable
from typing import Any

import torch_geometric
from torch_geometric.utils import _scatter, _segment

from phikernels.torch.reductions.scripting import scripted_as


def _changed(module: types.ModuleType, **names: Any) -> types.ModuleType:
    copy = types.ModuleType(module.__name__)
    vars(copy).update(vars(module), **names)
    return copy


def _seeing(function: Callable[..., Any], **names: Any) -> Callable[..., Any]:
    """Copy a function, with other values for some of its global names."""
    copy = types.FunctionType(function.__code__, function.__globals__ | names, argdefs=function.__defaults__)
    copy.__annotations__ = function.__annotations__
    return copy


def apply() -> None:
    pyg = _changed(torch_geometric, typing=_changed(torch_geometric.typing, WITH_TORCH_SCATTER=False))
    for function in (_scatter.scatter, _scatter.scatter_argmax, _segment.segment):
        scripted_as(_seeing(function, torch_geometric=pyg), function)
