"""spconv's settings, with its defaults. Programs may read and set them all, but only the first has an effect."""

import os
from pathlib import Path

from phikernels.compat.absent import missing_names

from .left_out import INTERNALS

# The order of the axes of the weights in the checkpoints to be loaded: "KRSC", "RSCK" or "RSKC". Empty to go by shape.
SAVED_WEIGHT_LAYOUT = os.environ.get("SPCONV_SAVED_WEIGHT_LAYOUT", "")

PACKAGE_NAME = "spconv"
PACKAGE_ROOT = Path(__file__).resolve().parent
NDIM_DONT_CARE = 3
BOOST_ROOT = None
SPCONV_BWD_SPLITK = [2**power for power in range(7)]
SPCONV_DEBUG_SAVE_PATH = ""
SPCONV_DIRECT_TABLE_HASH_SIZE_SCALE = 1.1
ALL_WEIGHT_IS_KRSC = SPCONV_CPP_GEMM = SPCONV_CPP_INDICE_PAIRS = SPCONV_DO_SORT = SPCONV_USE_DIRECT_TABLE = True
DISABLE_JIT = EDITABLE_INSTALLED = FILTER_HWIO = SPCONV_ALLOW_TF32 = SPCONV_CPP_INDICE_PAIRS_IGEMM = False
SPCONV_DEBUG_CPP_ONLY = SPCONV_DEBUG_NVRTC_KERNELS = SPCONV_DEBUG_WEIGHT = False
SPCONV_FX_TRACE_MODE = SPCONV_INT8_DEBUG = False

__getattr__ = missing_names(__name__, dict.fromkeys(["AllocKeys", "SPCONV_NVRTC_MODE"], INTERNALS))
