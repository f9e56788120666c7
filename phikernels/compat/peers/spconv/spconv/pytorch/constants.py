"""What spconv records about torch."""

import re

import torch

from phikernels.compat.absent import missing_names

PYTORCH_VERSION = [int(part) for part in re.findall(r"\d+", torch.__version__)[:3]]
TORCH_HAS_AMP = True


def is_amp_enabled() -> bool:
    return torch.is_autocast_enabled()


__getattr__ = missing_names(__name__)
