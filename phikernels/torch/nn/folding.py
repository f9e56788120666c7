"""Makes a copy of a model for inference, in which convolutions do the work of the layers that follow them."""

import copy
import sys

import torch

from phikernels.errors import InvalidArgumentError
from phikernels.stored import FoldedForward as FoldedForward
from phikernels.torch.nn.containers import SparseSequential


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
    with torch.inference_mode(False):
        # A model may refer to Python modules, which `deepcopy` would refuse.
        folded = copy.deepcopy(model, {id(each): each for each in list(sys.modules.values())}).requires_grad_(False)
    for module in folded.modules():
        if isinstance(module, SparseSequential):
            module._is_folded = True
    return folded
