"""The module that does nothing."""

from typing import Any

import torch

from phikernels.compat.absent import missing_names


class Identity(torch.nn.Module):
    def forward(self, input: Any) -> Any:
        return input

    def input_spatial_size(self, out_size: Any) -> Any:
        return out_size


__getattr__ = missing_names(__name__)
