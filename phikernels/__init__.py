"""Kernel dispatch after PaddlePaddle's PHI, with sparse, graph, sequence and mode kernels."""

from phikernels import opdefs, ops
from phikernels import stored as _stored
from phikernels.core.attributes import DataType, IntArray, Scalar
from phikernels.core.devices import Place, PlaceKind
from phikernels.core.disk_cache import DiskCache
from phikernels.core.geometry import Geometry
from phikernels.core.interrupts import interrupts_held
from phikernels.core.layouts import Layout
from phikernels.core.metas import Meta
from phikernels.dispatcher.calls import dispatch, explain, infer
from phikernels.dispatcher.context import Context
from phikernels.dispatcher.settings import options
from phikernels.dispatcher.tracing import trace
from phikernels.errors import (
    BackendUnavailableError,
    DuplicateKernelError,
    FallbackWarning,
    InvalidArgumentError,
    KernelNotFoundError,
    OutOfRangeError,
    PhiError,
    PluginWarning,
    UnknownOpError,
    VerificationError,
)
from phikernels.gradients import vjp
from phikernels.registration import (
    define_op,
    register_backend,
    register_kernel,
    register_namespace,
    register_place,
    unregister_kernel,
)
from phikernels.registry.entries import API_VERSION, Arg, Backend, Kernel, KernelKey
from phikernels.registry.hooks import hookimpl
from phikernels.registry.listing import kernels
from phikernels.tensors.base import Tensor
from phikernels.tensors.construction import ragged, sparse_coo, sparse_csr
from phikernels.tensors.conversion import tensor
from phikernels.tensors.rulebooks import Rulebook

__version__ = "0.3.0"

__all__ = [
    "API_VERSION",
    "Arg",
    "Backend",
    "BackendUnavailableError",
    "Context",
    "DataType",
    "DiskCache",
    "DuplicateKernelError",
    "FallbackWarning",
    "Geometry",
    "IntArray",
    "InvalidArgumentError",
    "Kernel",
    "KernelKey",
    "KernelNotFoundError",
    "Layout",
    "Meta",
    "OutOfRangeError",
    "PhiError",
    "Place",
    "PlaceKind",
    "PluginWarning",
    "Rulebook",
    "Scalar",
    "Tensor",
    "UnknownOpError",
    "VerificationError",
    "__version__",
    "define_op",
    "dispatch",
    "explain",
    "hookimpl",
    "infer",
    "interrupts_held",
    "kernels",
    "ops",
    "options",
    "ragged",
    "register_backend",
    "register_kernel",
    "register_namespace",
    "register_place",
    "sparse_coo",
    "sparse_csr",
    "tensor",
    "trace",
    "unregister_kernel",
    "vjp",
]

# Pickles name a class or function by its module, so with this one the files behind it are free to move.
for _name in __all__:
    _value = globals()[_name]
    if getattr(_value, "__qualname__", None) == _name and not _name.endswith(("Error", "Warning")):
        _value.__module__ = __name__

_stored.install()
opdefs.define_all()
register_namespace("aten", "phikernels.torch.aten.definitions:define")
