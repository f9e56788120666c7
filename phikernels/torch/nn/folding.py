"""Makes a copy of a model for inference, in which convolutions do the work of the layers that follow them."""

import copy
import sys
from typing import Any

import torch

from phikernels.errors import InvalidArgumentError
from phikernels.stored import FoldedForward as FoldedForward
from phikernels.torch.nn.containers import SparseSequential


class _Detaching(torch.overrides.TorchFunctionMode):
    """Lets `deepcopy` take tensors that have a history, such as a pruned weight or an output that a model keeps."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return function(*args, **kwargs or {})


def fold(model: torch.nn.Module) -> torch.nn.Module:
    """Return a copy of a model in `eval()` whose sparse convolutions also apply the BatchNorm and ReLU after them.

    This holds for the layers that follow each other in a SparseSequential. A block's own `forward` runs as written, and
    a layer that has hooks or is in training mode is called as usual. The copy has the same classes and state dict, and
    gives the same outputs within rounding. It reads its weights on every call. They do not require gradients.
    """
    if not isinstance(model, torch.nn.Module):
        raise InvalidArgumentError(f"fold: model must be a torch.nn.Module, got {type(model).__name__}")
    for name, module in model.named_modules():
        if module.training:
            raise InvalidArgumentError(f"fold: {name or 'model'} is in training mode; call model.eval() first")
    with torch.inference_mode(False), _Detaching():
        # A model may refer to Python modules, which `deepcopy` would refuse.
        folded = copy.deepcopy(model, {id(each): each for each in list(sys.modules.values())}).requires_grad_(False)
    for module in folded.modules():
        if isinstance(module, SparseSequential):
            module._is_folded = True
    return folded
