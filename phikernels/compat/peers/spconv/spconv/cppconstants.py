"""What programs ask about the build of spconv."""

import torch

from phikernels.compat.absent import missing_names

CPU_ONLY_BUILD = torch.version.cuda is None
HAS_BOOST = False

__getattr__ = missing_names(__name__)
