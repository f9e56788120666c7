"""Compares the results of a generated case, whose values nobody has chosen to be well conditioned.

Such a case may hold long sums, sums that cancel, near ties and overflow. An element that differs by more than the
usual tolerance is therefore looked at again, and is excused if rounding explains it. docs/conformance.md lists how.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from phikernels.core.dtypes import DType
from phikernels.dispatcher.verification import by_label
from phikernels.tensors.base import Tensor
from phikernels.tensors.comparison import (
    difference,
    disagreement,
    host_copy,
    is_complex,
    is_inexact,
    tolerance_for,
    widened,
)
from phikernels.testing.calls import Invocation, Target

# A near tie survives each perturbation half of the time.
PERTURBATIONS = 8
# 2^64 divided by the golden ratio, which spreads the bits of a number over the whole word.
MIXER = np.uint64(0x9E3779B97F4A7C15)


class Rounding:
    """What rounding can do to the results of one call."""

    def __init__(self, call: Invocation, tested: Target) -> None:
        self.call, self.tested = call, tested

    def unexplained(self, found: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> str | None:
        """Describe the first difference that rounding does not explain."""
        stated = self.call.op.tolerance
        for label, wanted in expected.items():
            actual = found.get(label)
            if actual is None or actual.meta != wanted.meta or actual.data.shape != wanted.data.shape:
                if problem := difference(label, actual, wanted, stated):
                    return problem
            elif not _are_same(actual, wanted) and difference(label, actual, wanted, stated):
                got, right = host_copy(actual), host_copy(wanted)
                with np.errstate(all="ignore"):
                    actual = actual.with_values(np.where(self._excused(label, got, right), right, got))
                if problem := disagreement({label: actual}, {label: wanted}, stated, self.recomputed):
                    return problem
        return None

    def recomputed(self, change: Callable[[Tensor], Tensor]) -> dict[str, Tensor]:
        answers = self.call.mapped(lambda name, label, value: change(value)).answers(self.tested)
        return by_label(answers.results if answers else {})

    def _excused(self, label: str, got: NDArray[Any], right: NDArray[Any]) -> NDArray[Any]:
        centre = widened(right)
        moves = np.max([np.zeros(right.shape), *(abs(each - centre) for each in _of(label, right, self._moved))], 0)
        moves = np.nan_to_num(moves, posinf=0)
        if not is_inexact(right.dtype):
            return np.asarray((moves > 0) & (abs(widened(got) - centre) <= moves))
        info = ml_dtypes.finfo(right.dtype)  # type: ignore[no-untyped-call]
        # Each addition of a long sum may round the same way, as it does when the terms repeat.
        drift = self._longest * _epsilon(right.dtype) / 4
        share = tolerance_for(right.dtype, self.call.op.tolerance) + drift
        typical = _median(centre) or min([1.0, *(_median(widened(each.data)) for each in self._floats)])
        allowed = share * (abs(centre) + typical) + np.maximum(moves, _median(moves))
        # A device may flush the subnormal numbers of the precision in which it computes.
        allowed += min(float(info.smallest_normal), float(np.finfo(np.float32).smallest_normal))
        found, *answers = (
            _within(each, float(info.max)) for each in (widened(got), centre, *_of(label, right, self._precise))
        )
        close = [abs(found - each) <= allowed for each in answers]
        has_overflowed = np.isinf(centre) & all(np.isfinite(each.data).all() for each in self._floats)
        return np.asarray(np.any(close, axis=0) & np.isfinite(centre) | has_overflowed)

    @cached_property
    def _floats(self) -> list[Tensor]:
        return [each for each in self.call.labelled.values() if is_inexact(each.dtype)]

    @cached_property
    def _longest(self) -> int:
        return max([1, *(extent for each in self.call.labelled.values() for extent in each.data.shape)])

    @cached_property
    def _moved(self) -> list[dict[str, Tensor]]:
        """The oracle's results for inputs that are moved by about the error of a sum of the call's length."""
        return [self._attempted(lambda value, turn=turn: self._perturbed(value, turn)) for turn in range(PERTURBATIONS)]  # type: ignore[misc]

    @cached_property
    def _precise(self) -> list[dict[str, Tensor]]:
        """The oracle's results in double precision, since its own rounding may be the greater one."""
        return [self._attempted(lambda x: x.with_values(widened(x.data)) if is_inexact(x.dtype) else x)]

    def _attempted(self, change: Callable[[Tensor], Tensor]) -> dict[str, Tensor]:
        # The op may refuse the new inputs.
        with contextlib.suppress(Exception):
            return self.recomputed(change)
        return {}

    def _perturbed(self, value: Tensor, turn: int) -> Tensor:
        """Move equal values equally, in every input, so that a tie stays a tie."""
        if not is_inexact(value.dtype):
            return value
        epsilon = float(ml_dtypes.finfo(value.dtype).eps)  # type: ignore[no-untyped-call]
        size = min(tolerance_for(value.dtype), 4 * epsilon * math.sqrt(max(self._longest, 16)))
        wide = widened(np.ravel(value.data))
        bits = wide.view(np.uint64) + np.uint64(turn)
        for _ in range(2):
            bits = (bits ^ (bits >> np.uint64(31))) * MIXER
        moved = wide.view(np.float64) * (1 + 2 * size * (bits / 2.0**63 - 1))
        return value.with_values(moved.view(wide.dtype).reshape(value.data.shape).astype(value.dtype))


def _are_same(first: Tensor, second: Tensor) -> bool:
    """Say whether all the bits are equal, which is usual and much quicker to find than a difference."""
    pairs = zip((first, *first._structure), (second, *second._structure), strict=True)
    return all(host_copy(one).tobytes() == host_copy(other).tobytes() for one, other in pairs)


def _of(label: str, like: NDArray[Any], runs: list[dict[str, Tensor]]) -> Iterator[NDArray[Any]]:
    return (widened(host_copy(run[label])) for run in runs if label in run and run[label].data.shape == like.shape)


def _within(array: NDArray[Any], top: float) -> NDArray[Any]:
    """Count an infinity as the largest number, since a result near that may round to either."""
    return array if is_complex(array.dtype) else np.clip(array, -top, top)


def _epsilon(dtype: DType) -> float:
    """Return the precision in which sums are expected to be kept."""
    return min(float(ml_dtypes.finfo(dtype).eps), float(np.finfo(np.float32).eps))  # type: ignore[no-untyped-call]


def _median(array: NDArray[Any]) -> float:
    sizes = abs(array[np.isfinite(array) & (array != 0)])
    return float(np.median(sizes)) if sizes.size else 0.0
