"""The keys of torch's dispatcher that this package uses, and the state in which it calls torch itself."""

import contextlib
import functools
from typing import Any

from phikernels.torch import internals

# Two keys that torch reserves for outside libraries and does not use: one below autograd, and one above it.
BELOW_AUTOGRAD, ABOVE_AUTOGRAD = "Fake", "DeferredInit"
DEVICE, DEVICE_AUTOGRAD, DEVICE_AUTOCAST = "PrivateUse1", "AutogradPrivateUse1", "AutocastPrivateUse1"


@functools.cache
def _above_kernels() -> Any:
    autograd = ("AutogradFunctionality", "AutogradOther", "ADInplaceOrView")
    return internals.key_set(*autograd, "AutocastCPU", "AutocastCUDA", DEVICE_AUTOCAST, BELOW_AUTOGRAD, ABOVE_AUTOGRAD)


def plainly() -> contextlib.AbstractContextManager[Any]:
    """Return the context in which calls go straight to their device's kernels: past autograd, autocast and `enable`."""
    return internals.without_keys(_above_kernels())
