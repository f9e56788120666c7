"""The module that runs sparse and dense layers in order."""

from collections import OrderedDict
from typing import Any

import torch

from phikernels.errors import InvalidArgumentError
from phikernels.torch.nn import fusing
from phikernels.torch.nn.modules import SparseModule as SparseModule
from phikernels.torch.nn.pointwise import promise_sites
from phikernels.torch.nn.voxels import SparseConvTensor


class SparseSequential(SparseModule):
    """Run modules in order, given by position, by keyword or as one OrderedDict.

    A SparseModule gets the SparseConvTensor. Any other module, such as BatchNorm1d, gets its features.
    """

    _is_folded = False

    def __init__(self, *args: Any, **kwargs: torch.nn.Module) -> None:
        super().__init__()
        named = args[0].items() if len(args) == 1 and isinstance(args[0], OrderedDict) else enumerate(args)
        for name, module in (*named, *kwargs.items()):
            self.add(module, str(name))

    def add(self, module: torch.nn.Module, name: str | None = None) -> None:
        """Append a module, under its position unless it is given a name."""
        name = str(len(self)) if name is None else name
        if name in self._modules:
            raise InvalidArgumentError(f"name {name!r} is already taken by another module")
        self.add_module(name, module)

    def __len__(self) -> int:
        return len(self._modules)

    def __getitem__(self, idx: int) -> Any:
        return list(self._modules.values())[idx]

    def forward(self, input: Any) -> Any:
        modules: Any = self._modules.values()
        for module in fusing.fused(modules) if self._is_folded else modules:
            if isinstance(module, (SparseModule, fusing.Run)) or not isinstance(input, SparseConvTensor):
                input = module(input)
            else:
                input = self._run_dense(module, input)
        return input

    def _run_dense(self, module: torch.nn.Module, input: SparseConvTensor) -> SparseConvTensor:
        promise_sites(module, input._features.shape[0])
        return input.replace_feature(module(input._features))
