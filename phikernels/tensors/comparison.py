"""Compares two backends' results. docs/conformance.md explains the tolerance."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from phikernels.core.dtypes import DType, is_floating
from phikernels.core.layouts import Layout
from phikernels.registry.places import kind_of
from phikernels.tensors.base import Tensor

TOLERANCES = {"float16": 2e-3, "bfloat16": 1.6e-2, "float32": 1e-4, "float64": 1e-11}
# A narrower float may be off by one step, but never by more than this share.
WIDEST_TOLERANCE = 0.25
# How many times the inputs are perturbed, and the share of the largest change in a result that is then allowed.
PERTURBATIONS = 3
SHARE_OF_CHANGE = 0.25
# Any numbers for which `sin(rate * x)` looks random.
TIED_RATES = (1009.0, 7919.0)

# An op's own tolerances, by dtype or under None for all.
Stated: TypeAlias = Mapping[DType | None, float]
# Computes the expected results again, after passing each input through the given function.
Recompute: TypeAlias = Callable[[Callable[[Tensor], Tensor]], Mapping[str, Tensor]]


def is_complex(dtype: DType) -> bool:
    return dtype.kind == "c" or "complex" in dtype.type.__name__


def is_inexact(dtype: DType) -> bool:
    return is_floating(dtype) or is_complex(dtype)


def widened(array: NDArray[Any]) -> NDArray[Any]:
    return array.astype(np.complex128 if is_complex(array.dtype) else np.float64)


def host_copy(value: Tensor) -> NDArray[Any]:
    """Copy the stored values to the host, as they are now."""
    return np.array(kind_of(value.place).download(value.data), order="C")


def tolerance_for(dtype: DType, stated: Stated | None = None) -> float:
    """Return the relative tolerance of a result. It is 0 for integers, unless the op names their dtype."""
    stated = stated or {}
    if dtype in stated or not is_inexact(dtype):
        return stated.get(dtype, 0.0)
    info = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    usual = TOLERANCES.get(info.dtype.name, min(max(float(info.eps), TOLERANCES["float64"]), WIDEST_TOLERANCE))
    return stated.get(None, usual)


def disagreement(
    actual: Mapping[str, Tensor], expected: Mapping[str, Tensor], stated: Stated, recompute: Recompute
) -> str | None:
    """Describe the first result that differs by more than rounding can explain, or return None."""
    for name, wanted in expected.items():
        compare = functools.partial(difference, name, actual.get(name), wanted, stated)
        # The noise costs several runs, so it is measured only if it can change the verdict.
        if (problem := compare()) and (compare(np.inf) or compare(_noise(name, wanted, recompute))):
            return problem
    return None


def _noise(name: str, expected: Tensor, recompute: Recompute) -> NDArray[Any]:
    """Measure how far each element moves when the inputs move by their tolerance.

    A sum that cancels keeps the rounding of its terms, whose size the result alone does not show.
    """
    rng, centre = np.random.default_rng(0), widened(host_copy(expected))

    def perturbed(rate: float | None, value: Tensor) -> Tensor:
        values = host_copy(value)
        if is_inexact(value.dtype):
            mantissas, exponents = np.frexp(np.nan_to_num(widened(values).real))
            steps = rng.standard_normal(values.shape) if rate is None else np.sin(rate * (mantissas + exponents))
            factors = 1 + tolerance_for(value.dtype) * steps
            values = np.asarray(widened(values) * factors).astype(value.dtype)
        return value.with_values(values)

    change = np.zeros(centre.shape)
    # With a rate, equal inputs move together. A maximum's gradient has its terms only while its ties hold.
    for rate in (*[None] * PERTURBATIONS, *TIED_RATES):
        # The op may refuse the new inputs, or answer them in another shape.
        with contextlib.suppress(Exception), np.errstate(all="ignore"):
            moved = widened(host_copy(recompute(functools.partial(perturbed, rate))[name])).reshape(centre.shape)
            change = np.maximum(change, np.nan_to_num(np.abs(moved - centre), posinf=0))
    return np.asarray(SHARE_OF_CHANGE * np.maximum(change, _typical(change)))


def difference(
    name: str, actual: Tensor | None, expected: Tensor | None, stated: Stated | None = None, noise: Any = 0.0
) -> str | None:
    """Describe what sets two results apart, with the worst element, or return None if they agree."""
    if actual is None or expected is None:
        return None if actual is expected else f"{name} is {actual}, expected {expected}"
    if (actual.layout, actual.shape) != (expected.layout, expected.shape):
        return f"{name} is {actual.meta}, expected {expected.meta}"
    *structure, ((label, found), (_, wanted)) = zip(_parts(name, actual), _parts(name, expected), strict=True)
    for (part, found_part), (_, wanted_part) in structure:
        if problem := array_difference(part, found_part.numpy(), wanted_part.numpy()):
            return problem
    return array_difference(label, found.numpy(), wanted.numpy(), stated, noise)


def _parts(name: str, value: Tensor) -> list[tuple[str, Tensor]]:
    """List a tensor's arrays, with the values last."""
    if value.layout is Layout.SPARSE_COO:
        return [(f"{name}.indices", value.indices), (f"{name}.values", value.values)]
    if value.layout is Layout.SPARSE_CSR:
        return [(f"{name}.crows", value.crows), (f"{name}.cols", value.cols), (f"{name}.values", value.values)]
    if value.layout is Layout.RAGGED:
        return [*((f"{name}.levels[{at}]", level) for at, level in enumerate(value.levels)), (name, value.values)]
    return [(name, value)]


def array_difference(
    name: str, actual: NDArray[Any], expected: NDArray[Any], stated: Stated | None = None, noise: Any = 0.0
) -> str | None:
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return f"{name} is {actual.dtype}{list(actual.shape)}, expected {expected.dtype}{list(expected.shape)}"
    if actual.tobytes() == expected.tobytes():
        return None
    excess = _excess(actual, expected, tolerance_for(expected.dtype, stated), noise)
    wrong = int(np.count_nonzero(excess > 1))
    if not wrong:
        return None
    worst = np.unravel_index(excess.argmax(), excess.shape)
    return (
        f"{name}[{', '.join(map(str, worst))}] is {actual[worst]}, expected {expected[worst]} "
        f"({wrong} of {excess.size} elements differ)"
    )


def _excess(actual: NDArray[Any], expected: NDArray[Any], tolerance: float, noise: Any) -> NDArray[Any]:
    """Return each element's error as a multiple of what it is allowed. NaNs and infinities must coincide."""
    if not tolerance and not is_inexact(expected.dtype):
        return np.where(actual == expected, 0.0, np.inf)
    with np.errstate(all="ignore"):
        found, wanted = widened(actual), widened(expected)
        sizes = np.abs(wanted)
        typical = _typical(sizes)
        # Among subnormal numbers, one step is a large share of the value.
        step = float(ml_dtypes.finfo(expected.dtype).smallest_subnormal) if is_inexact(expected.dtype) else 0.0  # type: ignore[no-untyped-call]
        absolute = np.minimum(tolerance * typical + noise + step, tolerance * max(typical, 1.0))
        excess = np.abs(found - wanted) / (tolerance * sizes + absolute)
    same = (found == wanted) | (np.isnan(found) & np.isnan(wanted))
    return np.where(same, 0.0, np.where(np.isnan(excess), np.inf, excess))


def _typical(sizes: NDArray[Any]) -> float:
    counted = sizes[np.isfinite(sizes) & (sizes != 0)]
    return float(np.median(counted)) if counted.size else 0.0


def as_bytes(array: NDArray[Any]) -> NDArray[np.uint8]:
    """View a contiguous array as one row of bytes for each element."""
    return array.reshape(-1).view(np.uint8).reshape(array.size, array.itemsize)


def element(name: str, array: NDArray[Any], flat: Any) -> str:
    return f"{name}[{', '.join(map(str, np.unravel_index(flat, array.shape)))}]"


def changed_bits(name: str, old: NDArray[Any], new: NDArray[Any]) -> str | None:
    """Describe the first element whose bits differ, or return None."""
    if (old.dtype, old.shape) != (new.dtype, new.shape):
        return f"{name} was {old.dtype}{list(old.shape)}, then {new.dtype}{list(new.shape)}"
    differs = as_bytes(old) != as_bytes(new)
    if not differs.any():
        return None
    at = int(differs.argmax()) // old.itemsize
    return f"{element(name, old, at)} was {old.flat[at]!s}, then {new.flat[at]!s}"
