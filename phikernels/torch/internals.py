"""Every use of torch's private interface, each with the reason why no public one serves.

tests/bridge/test_internals.py checks each of them, so that a torch release which changes one is noticed there.
"""

import contextlib
import contextvars
import functools
import importlib.util
import operator
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias, TypeVar, cast

import torch
from torch import _decomp, _prims_common, _tensor_str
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
    """Return a Function's `apply` without its Python wrapper, which serves only torch.func and doubles the cost.

    Its nodes then call `backward` directly too, without looking for `vjp` each time.
    """
    function._backward_cls.apply = function.backward  # type: ignore[attr-defined]
    apply: Callable[..., Any] = super(torch.autograd.Function, function).apply  # type: ignore[misc]
    return apply


def forward_mode_enabled() -> contextlib.AbstractContextManager[Any]:
    """Turn forward mode on again inside a Function's `jvp`. Otherwise an outer `jvp` silently gets zeros."""
    return forward_ad._set_fwd_grad_enabled(True)


@contextlib.contextmanager
def outside_transforms() -> Iterator[None]:
    """Make ordinary tensors, whatever transform, tracer or inference mode is on. Nothing public leaves them."""
    with torch._C._DisableFuncTorch(), _python_dispatch._disable_current_modes(), torch.inference_mode(False):
        yield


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

# Makes a tensor that has a shape and no memory, whose class sees each operator. Nothing public does.
make_wrapper_subclass = torch.Tensor._make_wrapper_subclass

# Within these, a tensor of such a class is an ordinary one: to Python's calls, and to the dispatcher.
without_torch_function = torch._C.DisableTorchFunctionSubclass
without_torch_dispatch = torch._C._DisableTorchDispatch

# These show and hide the batch of `is_grads_batched` at one level of nesting. A tensor that has none is expanded.
show_batch, hide_batch = torch._remove_batch_dim, torch._add_batch_dim


# What follows serves exports. tests/deploy checks it.

# Tells one `torch.jit.trace` from the next.
jit_trace = torch._C._get_tracing_state

# Puts a check of a tensor's value, with a message, into a graph. `torch._check` takes only sizes.
assert_in_graph = torch._assert_async


def is_exporting() -> bool:
    """In torch 2.11 the public function says True under `torch.compile` too."""
    return torch.compiler._is_exporting_flag


def version_of(tensor: torch.Tensor) -> int:
    """Return a number that changes with each write to the tensor."""
    return tensor._version


def trace_batch_norm_as(function: Callable[..., Any]) -> None:
    """Have torch's tracers, but no eager call, run `function(torch's own, *arguments)` for `torch.batch_norm`."""
    operator, key = torch.ops.aten.batch_norm.default, torch._C.DispatchKey.CompositeImplicitAutograd
    operator.py_impl(key)(functools.partial(function, functools.partial(operator._op_dk, key)))


# What `torch.batch_norm` calls in evaluation, once it has asked whether its input is empty.
batch_norm_in_evaluation = torch.ops.aten._native_batch_norm_legit_no_training.default


# What follows serves `aten`. tests/aten/test_internals.py checks it.

# torch's operators have no public class, and no public way to list them or to read their schemas.
Overload: TypeAlias = Any


def aten_overloads() -> dict[str, Overload]:
    """Return each operator of torch's dispatcher in the namespace aten, by its printed name less `.default`."""
    names = [name.replace("::", ".") for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")]
    parts = {name: (*name.split("."), "default") for name in names}
    return {name: getattr(getattr(torch.ops.aten, each[1]), each[2]) for name, each in parts.items()}


def schema_of(overload: Overload) -> Any:
    return overload._schema


def has_kernel(overload: Overload, key: str) -> bool:
    """Say whether a kernel is registered under this very dispatch key."""
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key(overload.name(), key))


def kernel_of(overload: Overload, key: str) -> Callable[..., Any]:
    """Return an operator's kernel for a dispatch key. The public `get_kernel` refuses a number for a tensor."""
    return functools.partial(overload._op_dk, _key(key))


def takes_numbers(overload: Overload) -> bool:
    """Say whether Python may pass a number for a tensor. torch's own C++ may do so for any operator."""
    return bool(torch._C._should_allow_numbers_as_tensors(overload.overloadpacket.__name__))


def _key(name: str) -> Any:
    """`torch.DispatchKey` does not have every key's name."""
    return torch._C._parse_dispatch_key(name)


def key_set(*names: str) -> Any:
    sets = [torch.DispatchKeySet(_key(name)) for name in names]
    return functools.reduce(operator.or_, sets)


def has_fallback(key: str) -> bool:
    return bool(torch._C._dispatch_has_backend_fallback(_key(key)))


def with_key(name: str) -> contextlib.AbstractContextManager[Any]:
    """Turn a dispatch key on for this thread and its backward passes. A dispatch mode would put every op in Python."""
    return torch._C._IncludeDispatchKeyGuard(_key(name))


# Turns a set of dispatch keys off for this thread.
without_keys = torch._C._ExcludeDispatchKeyGuard


def backward_context() -> contextvars.Context | None:
    """Return the context of the call that started this backward pass. Autograd's threads have empty ones."""
    return torch._C._get_obj_in_tls("context") if torch._C._is_key_in_tls("context") else None


def common_dtype(*operands: Any) -> torch.dtype:
    """Apply torch's type promotion to tensors and numbers. The public `result_type` takes only two."""
    kind = _prims_common.ELEMENTWISE_TYPE_PROMOTION_KIND.DEFAULT
    return _prims_common.elementwise_dtypes(*operands, type_promotion_kind=kind)[1]


def decomposition_of(overload: Overload) -> Callable[..., Any] | None:
    """Return torch's Python decomposition. The public table in `torch.export` has only those outside its core set."""
    return _decomp.decomposition_table.get(overload)


def op_infos() -> list[Any]:
    """Return torch's descriptions of its operators, with their sample inputs. Importing them takes seconds."""
    is_absent = importlib.util.find_spec("expecttest") is None
    if is_absent:
        # They name it as the base of a test class that we never use, and torch does not install it.
        sys.modules["expecttest"] = types.ModuleType("expecttest")
        vars(sys.modules["expecttest"])["TestCase"] = importlib.import_module("unittest").TestCase
    # The import would forbid the program to set flags such as `torch.backends.mkldnn.enabled`.
    allowed = vars(torch.backends)["m"].__allow_nonbracketed_mutation_flag
    try:
        infos: list[Any] = importlib.import_module("torch.testing._internal.common_methods_invocations").op_db
        return infos
    finally:
        vars(torch.backends)["m"].__allow_nonbracketed_mutation_flag = allowed
        if is_absent:
            del sys.modules["expecttest"]


def next_node_number() -> int:
    """Return the number that this thread's next node in the autograd graph will get."""
    return int(torch._C._autograd._get_sequence_nr())


def running_node_number() -> int | None:
    """Return the number of the node whose backward is running, if one is."""
    node = torch._C._current_autograd_node()
    return None if node is None else int(node._sequence_nr())


def can_add_device() -> bool:
    """Say whether this torch has all that a device in Python needs. The public way is a C++ extension."""
    has_setup = hasattr(torch.utils.backend_registration, "_setup_privateuseone_for_python_backend")
    return has_setup and hasattr(torch.UntypedStorage, "_swap_data_ptr_")


def extra_device_name() -> str | None:
    """Return the name of torch's one extra device, if some library has taken it."""
    name = torch._C._get_privateuse1_backend_name()
    return None if name == "privateuseone" else name


def add_device(name: str, module: object) -> None:
    """Name torch's extra device, and give it the hooks that torch's C++ asks for."""
    torch.utils.backend_registration._setup_privateuseone_for_python_backend(name, module)


def blank_device_tensor(dtype: torch.dtype) -> torch.Tensor:
    """Return an empty tensor on the extra device, which has no allocator."""
    return torch._C._acc.create_empty_tensor((0,), dtype)


def storage_at(address: int, device: torch.device, nbytes: int) -> torch.UntypedStorage:
    """Return a storage that owns no memory."""
    return cast(torch.UntypedStorage, torch._C._construct_storage_from_data_pointer(address, device, nbytes))


def set_storage_size(storage: torch.UntypedStorage, nbytes: int) -> None:
    """Resize a storage of `storage_at`, for all its tensors. torch swaps only if one of the two is empty."""
    address = storage.data_ptr()
    for size in (0, nbytes):
        storage._swap_data_ptr_(storage_at(address, storage.device, size))  # type: ignore[attr-defined]


def with_lazy_flags(tensor: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """Make a tensor lazily conjugated or negated if another is."""
    torch._C._set_conj(tensor, like.is_conj())
    torch._C._set_neg(tensor, like.is_neg())
    return tensor


def print_through(change: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """Have torch format the values of `change(tensor)`. It moves tensors to the host only for a few devices."""
    format_values: Callable[..., str] = _tensor_str._tensor_str
    _tensor_str._tensor_str = lambda tensor, indent: format_values(change(tensor), indent)
