"""Lets TorchScript call Python functions that it cannot compile."""

import typing
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.jit._builtins import _register_builtin

from phikernels.torch import indexes

F = TypeVar("F", bound=Callable[..., Any])

# TorchScript reads annotations, and knows no FrozenIndex.
if typing.TYPE_CHECKING:
    Index: typing.TypeAlias = indexes.Index
else:
    Index = torch.Tensor

_library = torch.library.Library("phikernels_scatter", "DEF")


def define_operator(library: torch.library.Library, function: Callable[..., Any]) -> str:
    """Make `function` a torch operator in `library`, and return its name there. Autograd sees what it calls."""
    name = function.__name__
    # A call may write to `out`, so TorchScript must keep it even if its result is not used.
    library.define(name + torch.library.infer_schema(function, mutates_args=()), "CONSERVATIVE")
    library.impl(name, function, "CompositeImplicitAutograd")
    return f"{library.ns}::{name}"


def scriptable(function: F) -> F:
    """Have TorchScript compile a call of `function` as one operator. Python still calls it directly.

    Saved scripts hold the function's name and signature, so those must not change.
    """
    _register_builtin(function, define_operator(_library, function))
    return function
