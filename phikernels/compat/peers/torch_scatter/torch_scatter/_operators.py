"""Defines `torch.ops.torch_scatter`, which saved TorchScript models and copies of that library's Python code call."""

from collections.abc import Mapping
from typing import Any

import torch

from phikernels.torch.reductions.scripting import cuda_version, define_operator

NAMES = (
    *("scatter_sum", "scatter_mul", "scatter_mean", "scatter_min", "scatter_max", "gather_coo", "gather_csr"),
    *("segment_sum_coo", "segment_mean_coo", "segment_min_coo", "segment_max_coo"),
    *("segment_sum_csr", "segment_mean_csr", "segment_min_csr", "segment_max_csr"),
)

_library = torch.library.Library("torch_scatter", "FRAGMENT")


def define_all(functions: Mapping[str, Any]) -> None:
    # If the real library was imported first, its operators cannot be removed.
    if not hasattr(torch.ops.torch_scatter, "cuda_version"):
        for function in (cuda_version, *(functions[name] for name in NAMES)):
            define_operator(_library, function.__name__, function)
