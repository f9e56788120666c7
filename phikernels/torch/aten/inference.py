"""Asks torch for the shapes, strides and dtypes of a call's results, without the call's data."""

import math
import re
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from phikernels.core import lists
from phikernels.core.caches import cache
from phikernels.torch.aten import keys
from phikernels.torch.aten.schemas import Named, Operator

# The meta kernels of these give CUDA's shapes or dtypes for side results, which differ from the CPU's.
UNLIKE_THE_CPU = re.compile(r"embedding_bag|log_sigmoid_forward|_ctc_loss|mkldnn")
# So do those of the norms, for their mean and deviation. These are too common to run twice, so they are corrected.
NORMS = re.compile(r"_?native_(batch|layer|group)_norm(_legit.*)?")
# The most elements of an argument for which the CPU's kernel is run only to learn shapes.
MAX_ZEROS = 2**28
# The dtype of a result that is a Python number.
NUMBERS = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}


class Spec(NamedTuple):
    """A tensor without its data. If the data decide its size, its extents are None, and so are its `strides`."""

    shape: tuple[Any, ...]
    strides: tuple[int, ...] | None
    dtype: torch.dtype

    def empty(self, device: Any) -> torch.Tensor:
        if self.strides is None:
            return torch.empty(self.shape, dtype=self.dtype, device=device)
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device)


def spec_of(tensor: torch.Tensor) -> Spec:
    return Spec(tuple(tensor.shape), tensor.stride(), tensor.dtype)


def outline(named: Named) -> tuple[Any, ...]:
    """Return a call's arguments without their data, as a key in which 1, 1.0 and True differ."""
    return tuple(map(_outlined, named.values()))


def _outlined(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return spec_of(value)
    if isinstance(value, Spec):
        return value
    return (list, tuple(map(_outlined, value))) if isinstance(value, list | tuple) else (type(value), value)


def filled(operator: Operator, outlined: tuple[Any, ...], make: Callable[[Spec], Any], device: Any) -> Named:
    """Return the arguments of an outline, with new tensors."""

    def restored(value: Any) -> Any:
        if isinstance(value, Spec):
            return make(value)
        return list(map(restored, value[1])) if value[0] is list else value[1]

    named = dict(zip(operator.names, map(restored, outlined), strict=True))
    return named | {each.name: torch.device(device) for each in operator.attributes if each.kind == "Device"}


def expected(operator: Operator, outlined: tuple[Any, ...]) -> list[Any] | str:
    """Return a Spec, a list of them or None for each result, or else why torch refuses the call."""
    return _expected(operator, outlined, torch.get_default_dtype())


@cache(4096)
def _expected(operator: Operator, outlined: tuple[Any, ...], default_dtype: torch.dtype) -> list[Any] | str:
    try:
        with keys.plainly(), warnings.catch_warnings(action="ignore"):
            if UNLIKE_THE_CPU.search(operator.base) or _may_keep_channels_last(operator, outlined):
                return _on_zeros(operator, outlined, _result_spec)
            try:
                named = filled(operator, outlined, lambda spec: spec.empty("meta"), "meta")
                specs = [lists.mapped(_result_spec, each) for each in operator.unpack(operator.call(named))]
                return _with_statistics(specs, named) if NORMS.fullmatch(operator.base) else specs
            except Exception as error:
                if "dynamic_output_shape" in operator.tags:
                    return _on_zeros(operator, outlined, _unsized)
                if isinstance(error, NotImplementedError) or "data_dependent_output" in operator.tags:
                    return _on_zeros(operator, outlined, _result_spec)
                raise
    # Meta kernels raise errors of many kinds, even AssertionError.
    except Exception as error:
        return str(error).partition("\n")[0] or type(error).__name__


def _with_statistics(specs: list[Spec], named: Named) -> list[Spec]:
    """On the CPU, a norm's output is contiguous. Its statistics have its parameters' dtype, and are empty if unused."""
    holders = (named.get(name) for name in ("weight", "bias", "running_mean", "input"))
    dtype = next(each.dtype for each in holders if each is not None)
    is_unused = "running_mean" in named and not named.get("training")
    statistics = [Spec((0,) if is_unused else each.shape, None, dtype) for each in specs[1:3]]
    return [spec_of(each._replace(strides=None).empty("meta")) for each in (specs[0], *statistics)] + specs[3:]


def _may_keep_channels_last(operator: Operator, outlined: tuple[Any, ...]) -> bool:
    """The meta kernels of convolutions and pools do not always choose the memory format that the CPU's do."""
    images = (each for each in outlined if isinstance(each, Spec) and each.strides and len(each.shape) in (4, 5))
    is_last = any(each.strides[1] == 1 < each.shape[1] and each.strides[-1] > 1 for each in images)  # type: ignore[index]
    return is_last and "pointwise" not in operator.tags


def _on_zeros(operator: Operator, outlined: tuple[Any, ...], describe: Callable[[Any], Spec]) -> list[Any]:
    """Run the CPU's kernel, for want of a meta kernel that agrees with it."""

    def zeros(spec: Spec) -> torch.Tensor:
        if math.prod(spec.shape) > MAX_ZEROS:
            raise ValueError(f"the shapes of its results are known only for at most {MAX_ZEROS:,} elements")
        tensor = spec.empty("cpu")
        tensor.as_strided([tensor.untyped_storage().nbytes() // tensor.itemsize], [1]).zero_()
        return tensor

    state = torch.get_rng_state()
    try:
        returned = operator.call(filled(operator, outlined, zeros, "cpu"))
    finally:
        if operator.is_random:
            torch.set_rng_state(state)
    return [lists.mapped(describe, each) for each in operator.unpack(returned)]


def _result_spec(result: Any) -> Spec:
    if not isinstance(result, torch.Tensor):
        return Spec((), (), NUMBERS[type(result)])
    if result.layout is not torch.strided or result.is_quantized or result.is_nested:
        raise TypeError("its result is not a dense tensor")
    return spec_of(result)


def _unsized(result: Any) -> Spec:
    spec = _result_spec(result)
    return Spec((None,) * len(spec.shape), None, spec.dtype)
