"""The rule by which an index is broadcast, which programs import for their own use."""

from phikernels.compat.absent import missing_names
from phikernels.torch.reductions.plain import broadcast

__all__ = ["broadcast"]
__getattr__ = missing_names(__name__)
