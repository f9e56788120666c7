"""The base class of the sparse layers."""

from typing import Any

import torch

from phikernels.stored import FoldedForward


class SparseModule(torch.nn.Module):
    """Subclass this to make SparseSequential pass a module the whole SparseConvTensor, and not just its features."""

    # For models that release 0.1 stored.
    _sparse_unique_name = ""

    def __init__(self, name: str | None = None) -> None:
        super().__init__()
        self.name = name
        self._sparse_unique_name = ""

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if isinstance(state.get("forward"), FoldedForward):
            del self.forward
            self._is_folded = True

    def _load_from_state_dict(self, *arguments: Any, **keywords: Any) -> None:
        # A program that converts checkpoints itself replaces this method or adds a hook. So this hook is added here,
        # and last: it is then either gone, or finds the work done.
        with self.register_load_state_dict_pre_hook(type(self)._adapt_checkpoint):  # type: ignore[no-untyped-call]
            super()._load_from_state_dict(*arguments, **keywords)

    def _adapt_checkpoint(self, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
        """Bring this module's entries of a state dict that is being loaded into today's form."""
