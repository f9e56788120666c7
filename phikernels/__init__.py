"""Kernel dispatch after PaddlePaddle's PHI, with sparse, graph, sequence and mode kernels."""

from phikernels import opdefs, ops
from phikernels.construction import ragged, sparse_coo
from phikernels.context import Context
from phikernels.devices import Place, PlaceKind
from phikernels.dispatcher import dispatch, explain, infer
from phikernels.entries import API_VERSION, Arg, Backend, Kernel, KernelKey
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
from phikernels.geometry import Geometry
from phikernels.gradients import vjp
from phikernels.hooks import hookimpl
from phikernels.layouts import Layout
from phikernels.listing import kernels
from phikernels.metas import Meta
from phikernels.registration import define_op, register_backend, register_kernel, unregister_kernel
from phikernels.rulebooks import Rulebook
from phikernels.settings import options
from phikernels.tensors import Tensor, tensor
from phikernels.tracing import trace

__version__ = "0.1.0"

__all__ = [
    "API_VERSION",
    "Arg",
    "Backend",
    "BackendUnavailableError",
    "Context",
    "DuplicateKernelError",
    "FallbackWarning",
    "Geometry",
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
    "Tensor",
    "UnknownOpError",
    "VerificationError",
    "__version__",
    "define_op",
    "dispatch",
    "explain",
    "hookimpl",
    "infer",
    "kernels",
    "ops",
    "options",
    "ragged",
    "register_backend",
    "register_kernel",
    "sparse_coo",
    "tensor",
    "trace",
    "unregister_kernel",
    "vjp",
]

opdefs.define_all()
