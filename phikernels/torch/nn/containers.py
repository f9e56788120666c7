"""Modules that hold sparse layers."""

from collections import OrderedDict
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_or_true

from phikernels.errors import InvalidArgumentError
from phikernels.torch.nn.voxels import SparseConvTensor


class SparseModule(torch.nn.Module):
    """A module to which SparseSequential passes the whole SparseConvTensor, and not just its features."""

    # For models that the first release stored.
    _sparse_unique_name = ""

    def __init__(self, name: str | None = None) -> None:
        super().__init__()
        self.name = name
        self._sparse_unique_name = ""

    def _load_from_state_dict(self, *arguments: Any, **keywords: Any) -> None:
        # A program that converts checkpoints itself replaces this method or adds a hook. So this hook is added here,
        # and last: it is then either gone, or finds the work done.
        with self.register_load_state_dict_pre_hook(type(self)._adapt_checkpoint):  # type: ignore[no-untyped-call]
            super()._load_from_state_dict(*arguments, **keywords)

    def _adapt_checkpoint(self, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
        """Bring this module's entries of a state dict that is being loaded into today's form."""


class SparseSequential(SparseModule):
    """Runs modules in order, given by position, by keyword or as one OrderedDict. Dense ones see only the features."""

    def __init__(self, *args: Any, **kwargs: torch.nn.Module) -> None:
        super().__init__()
        named = args[0].items() if len(args) == 1 and isinstance(args[0], OrderedDict) else enumerate(args)
        for name, module in (*named, *kwargs.items()):
            self.add(module, str(name))

    def add(self, module: torch.nn.Module, name: str | None = None) -> None:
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
        for module in modules:
            if isinstance(module, SparseModule) or not isinstance(input, SparseConvTensor):
                input = module(input)
            else:
                input = self._run_dense(module, input)
        return input

    def _run_dense(self, module: torch.nn.Module, input: SparseConvTensor) -> SparseConvTensor:
        promise_sites(module, input.features.shape[0])
        return input.replace_feature(module(input.features))


def promise_sites(module: torch.nn.Module, sites: int) -> None:
    """Batch normalisation asks whether it has enough rows, which a compiled graph cannot tell after a strided layer."""
    if isinstance(module, (torch.nn.BatchNorm1d, torch.nn.SyncBatchNorm)):
        is_enough = sites > (1 if module.training else 0)
        # Under torch.jit.trace a size is a tensor.
        if not isinstance(is_enough, torch.Tensor) and guard_or_true(is_enough):
            torch._check(is_enough)
