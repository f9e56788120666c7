"""Every use of torch's private interface, each with the reason why no public one serves.

tests/bridge/test_internals.py checks each of them, so that a torch release which changes one is noticed there.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch._C._dynamo import eval_frame
from torch._inductor import config as inductor_config
from torch.autograd import forward_ad
from torch.jit._builtins import _register_builtin
from torch.utils import _python_dispatch

F = TypeVar("F", bound=Callable[..., Any])

# Under torch.func, tensors look ordinary but have no memory, and autograd needs a slower kind of Function.
are_transforms_active = torch._C._are_functorch_transforms_active

# The public function asks about one type of device, and finding a tensor's type takes longer than this call.
is_any_autocast_enabled = torch._C._is_any_autocast_enabled

# `Tensor.numpy` forbids resizing the storage ever after, which FSDP does, and `Tensor.__dlpack__` is slow Python.
dlpack_capsule = torch._C._to_dlpack_versioned


# A tensor that has outlived a transform of torch.func, as one saved by `vjp` does, has its memory behind a wrapper.
unwrap_if_dead = torch._C._functorch.unwrap_if_dead

# Inside a transform, says whether this very tensor is one of the transform's, and so has no memory to read.
is_transformed = torch._C._functorch.is_functorch_wrapped_tensor

# Makes TorchScript compile each call of a Python function as one torch op, which nothing public does.
register_script_builtin = _register_builtin

# In a backward pass, says whether `retain_graph` was given, so that what torch did not save can be freed with the rest.
keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph

# Under `is_grads_batched` gradients look ordinary and have no memory. torch can loop over them only in a torch op.
is_batched_gradient = torch._C._functorch.is_legacy_batchedtensor

# The public `torch.jit.is_tracing` adds two Python calls.
is_jit_tracing = torch._C._is_tracing


# The handle of torch's current stream on a GPU. The public way builds a Stream object. Only CUDA builds have it.
cuda_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)

# This is `torch.backends.cuda.matmul.fp32_precision`, which Python finds only after a failed look-up.
matmul_precision = functools.partial(torch._C._get_fp32_precision_getter, "cuda", "matmul")

# The public `torch.are_deterministic_algorithms_enabled` adds a Python call.
is_deterministic = torch._C._get_deterministic_algorithms


def watchers() -> tuple[bool, bool]:
    """Say whether torch is recording calls, and whether forward mode is on. Every call asks this.

    A compiler, `torch.jit.trace` and a dispatch mode such as FlopCounterMode all record. Nothing public tells of a
    dispatch mode, and the public way to learn of forward mode is to unpack every tensor.
    """
    is_recording = torch.compiler._is_compiling_flag or _python_dispatch._is_in_torch_dispatch_mode or is_jit_tracing()
    return is_recording, forward_ad._current_level >= 0


def never_compiled(function: F) -> F:
    """Keep torch.compile out of a function and all that it calls. `torch.compiler.disable` adds a tenth to a call."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function


def plain_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Return a Function's `apply` without its Python wrapper, which serves only torch.func and doubles the cost."""
    apply: Callable[..., Any] = super(torch.autograd.Function, function).apply  # type: ignore[misc]
    return apply


def forward_mode_enabled() -> contextlib.AbstractContextManager[Any]:
    """Turn forward mode on again inside a Function's `jvp`. Otherwise an outer `jvp` silently gets zeros."""
    return forward_ad._set_fwd_grad_enabled(True)


def below_autograd() -> contextlib.AbstractContextManager[Any]:
    """Let an op's autograd kernel call the op. `register_autograd` takes no in-place op, and has no forward mode."""
    return torch._C._AutoDispatchBelowAutograd()


def add_to_compile_cache_key(name: str, value: str) -> None:
    """Make the graphs that torch.compile keeps on disk depend on a value. The public tag belongs to the user."""
    inductor_config.unsafe_marked_cacheable_functions[name] = value


def unregister(library: torch.library.Library) -> None:
    """Remove a library's ops at once, so that an op can be defined again. The public way waits for the collector."""
    library._destroy()


def has_hooks(module: torch.nn.Module) -> bool:
    """Say whether a hook would see a call of the module, or its gradients. Nothing public lists them."""
    own = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    return bool(own or torch.nn.modules.module._has_any_global_hook())


# The public `torch.export.register_dataclass` would make a leaf of every size, and check what it rebuilds.
register_pytree_node = torch.utils._pytree.register_pytree_node
SequenceKey = torch.utils._pytree.SequenceKey
