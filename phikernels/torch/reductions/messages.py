"""A tensor with a row for each edge, which is computed only if something other than a reduction needs it."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from phikernels.registry.tables import registry
from phikernels.torch import internals
from phikernels.torch.memory.devices import joined
from phikernels.torch.memory.indexes import Index, is_worth_caching, snapshot, unwrap
from phikernels.torch.modes import ORDINARY, TRACKED, mode_of

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_MULTIPLIES = {torch.mul, Tensor.mul, Tensor.__mul__, Tensor.__rmul__}
_PROPERTIES = ("shape", "ndim", "dtype", "device", "layout", "is_cuda", "requires_grad")
_READS_NO_VALUES = {
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point, Tensor.__len__),
    *(Tensor.new_empty, Tensor.new_full, Tensor.new_ones, Tensor.new_zeros),
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES),
}
# torch refuses these for a tensor of our class, or would copy the class.
_NEEDS_AN_ORDINARY_TENSOR = {Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.__reduce_ex__, Tensor.__deepcopy__}


def is_plain(values: Any, *indexes: Any) -> bool:
    """Say whether these are ordinary floats and vectors of indexes, in a call that at most autograd watches."""
    return (
        type(values) in ORDINARY
        and mode_of([values]) <= TRACKED
        and values.dtype in FLOATS
        and values.layout is torch.strided
        and (values.is_cpu or (values.is_cuda and _can_run_on(values.device)))
        and all(_is_index(each, values.device) for each in indexes)
    )


def _can_run_on(device: torch.device) -> bool:
    """A program on a GPU must keep working where no backend serves it, and while it captures a CUDA graph."""
    found = joined(registry.revision, device)
    backends = [each for each in registry.backends.values() if found and each.place == found.kind.name]
    return not all(map(registry.unavailable, backends)) and not torch.cuda.is_current_stream_capturing()


def _is_index(index: Any, device: torch.device) -> bool:
    return (
        type(index) is Tensor
        and index.dtype in (torch.int32, torch.int64)
        and (index.ndim, index.device) == (1, device)
    )


def held(index: Tensor) -> Index:
    """Return what `index` holds now, safe from later edits."""
    return snapshot(index) if is_worth_caching(index) else index.clone()


class Recipe(NamedTuple):
    """Says how to compute messages. Its tensors are copies, so a later edit of the originals changes nothing."""

    x: Tensor
    sources: Index
    # Gathers the rows, and reports a bad index in the words of whoever asked for them.
    select: Callable[[Tensor, Tensor], Tensor]
    weight: Tensor | None = None

    def compute(self) -> Tensor:
        rows = self.select(self.x, unwrap(self.sources))
        return rows if self.weight is None else rows.mul_(self.weight)


class Messages(Tensor):
    """The rows `x[sources]`, perhaps times a weight, which `fused.reduce` takes without computing them.

    Any other use gives this tensor its memory, and it is an ordinary one from then on. It has its own place in
    autograd's graph, because a custom Function or a TorchScript function takes it without asking its class.
    """

    recipe: Recipe | None
    # The messages to which a weight was applied.
    unweighted: "Messages | None" = None

    @staticmethod
    def __new__(cls: Any, recipe: Recipe) -> Any:
        x = recipe.x
        shape = recipe.sources.shape[0], *x.shape[1:]
        self = internals.make_wrapper_subclass(cls, shape, dtype=x.dtype, device=x.device)
        self.recipe = recipe
        return self

    def fill(self) -> None:
        if self.recipe is not None:
            with (
                internals.without_torch_function(),
                # The memory must be of the same kind as this tensor, whatever the mode is by now.
                torch.inference_mode(self.is_inference()),
                torch.no_grad(),
                internals.without_torch_dispatch(),
            ):
                self.data = self.recipe.compute()
            self.recipe = self.unweighted = None

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with internals.without_torch_function():
            if function in _MULTIPLIES and len(args) == 2 and not kwargs:
                for messages, weight in (args, args[::-1]):
                    if _can_weight(messages, weight):
                        return _weighted(messages, weight)
            if function in _READS_NO_VALUES:
                _fill_all([args[1:], kwargs])
                with internals.without_torch_dispatch():
                    return function(*args, **kwargs or {})
            _fill_all([args, kwargs])
            if function in _NEEDS_AN_ORDINARY_TENSOR:
                args = args[0].view_as(args[0]), *args[1:]
            return function(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        _fill_all([args, kwargs])
        with internals.without_torch_function(), internals.without_torch_dispatch():
            return function(*args, **kwargs or {})


def _fill_all(values: Iterable[Any]) -> None:
    for each in values:
        if isinstance(each, Messages):
            each.fill()
        elif isinstance(each, (list, tuple, dict)):
            _fill_all(each.values() if isinstance(each, dict) else each)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, recipe: Recipe) -> Any:
        ctx.shape, ctx.sources = x.shape, recipe.sources
        return Messages(recipe)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad.new_zeros(ctx.shape).index_add_(0, unwrap(ctx.sources), grad), None


class _Weight(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, unweighted: Messages, weight: Tensor, recipe: Recipe) -> Any:
        ctx.sources = recipe.sources
        ctx.save_for_backward(recipe.x, weight)
        return Messages(recipe)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        (x, weight), (for_rows, for_weight, _) = ctx.saved_tensors, ctx.needs_input_grad
        weight_grad = (grad * x.index_select(0, unwrap(ctx.sources))).sum_to_size(weight.shape) if for_weight else None
        return grad * weight if for_rows else None, weight_grad, None


def gather(x: Tensor, sources: Tensor, select: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Return `select(x, sources)`, which takes rows, without computing it. The arguments must pass `is_plain`."""
    copy = x.clone(memory_format=torch.contiguous_format)
    recipe = Recipe(copy, held(sources), select)
    messages: Tensor = _Gather.apply(copy, recipe)  # type: ignore[no-untyped-call]
    return messages


def _can_weight(messages: Any, weight: Any) -> bool:
    if type(messages) is not Messages or messages.recipe is None or messages.recipe.weight is not None:
        return False
    if not is_plain(weight) or weight.device != messages.device:
        return False
    shape, found = messages.shape, weight.shape
    if len(found) != len(shape) or found[0] != shape[0]:
        return False
    # The op takes weights for the first axes of a row, or for the last.
    ones = (1,) * len(shape)
    return any(found[1:] in (shape[1:at] + ones[at:], ones[1:at] + shape[at:]) for at in range(1, len(shape) + 1))


def _weighted(messages: Messages, weight: Tensor) -> Messages:
    assert messages.recipe is not None
    dtype = torch.promote_types(messages.dtype, weight.dtype)
    weight = weight.to(dtype, copy=True, memory_format=torch.contiguous_format)
    recipe = messages.recipe._replace(x=messages.recipe.x.to(dtype), weight=weight)
    if not torch.is_grad_enabled():
        recipe = recipe._replace(x=recipe.x.detach())
    weighted: Messages = _Weight.apply(messages, weight, recipe)  # type: ignore[no-untyped-call]
    weighted.unweighted = messages
    return weighted
