"""How far two backends' results may differ."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from phikernels.core.dtypes import is_floating
from phikernels.core.layouts import Layout
from phikernels.tensors.base import Tensor

# Every other dtype must match exactly.
TOLERANCES = {"float16": 2e-3, "bfloat16": 1.6e-2, "float32": 1e-4, "float64": 1e-11}


def difference(name: str, actual: Tensor | None, expected: Tensor | None) -> str | None:
    """What sets two results apart, with the worst element, or None if they agree."""
    if actual is None or expected is None:
        return None if actual is expected else f"{name} is {actual}, expected {expected}"
    if (actual.layout, actual.shape) != (expected.layout, expected.shape):
        return f"{name} is {actual.meta}, expected {expected.meta}"
    for (part, found), (_, wanted) in zip(_parts(name, actual), _parts(name, expected), strict=True):
        if problem := array_difference(part, found.numpy(), wanted.numpy()):
            return problem
    return None


def _parts(name: str, value: Tensor) -> list[tuple[str, Tensor]]:
    if value.layout is Layout.SPARSE_COO:
        return [(f"{name}.indices", value.indices), (f"{name}.values", value.values)]
    if value.layout is Layout.SPARSE_CSR:
        return [(f"{name}.crows", value.crows), (f"{name}.cols", value.cols), (f"{name}.values", value.values)]
    if value.layout is Layout.RAGGED:
        return [*((f"{name}.levels[{at}]", level) for at, level in enumerate(value.levels)), (name, value.values)]
    return [(name, value)]


def array_difference(name: str, actual: NDArray[Any], expected: NDArray[Any]) -> str | None:
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return f"{name} is {actual.dtype}{list(actual.shape)}, expected {expected.dtype}{list(expected.shape)}"
    excess = _excess(actual, expected)
    wrong = int(np.count_nonzero(excess > 1))
    if not wrong:
        return None
    worst = np.unravel_index(excess.argmax(), excess.shape)
    return (
        f"{name}[{', '.join(map(str, worst))}] is {actual[worst]}, expected {expected[worst]} "
        f"({wrong} of {excess.size} elements differ)"
    )


def _excess(actual: NDArray[Any], expected: NDArray[Any]) -> NDArray[Any]:
    """Each element's error as a multiple of what it is allowed. NaNs and infinities must coincide."""
    tolerance = TOLERANCES.get(expected.dtype.name)
    if tolerance is None or not is_floating(expected.dtype):
        return np.where(actual == expected, 0.0, np.inf)
    with np.errstate(all="ignore"):
        found, wanted = actual.astype(np.float64), expected.astype(np.float64)
        # A sum that cancels keeps the rounding of its terms, for whose size the typical element stands in.
        magnitudes = np.abs(wanted[np.isfinite(wanted) & (wanted != 0)])
        typical = max(1.0, float(np.median(magnitudes))) if magnitudes.size else 1.0
        excess = np.abs(found - wanted) / (tolerance * (np.abs(wanted) + typical))
    same = (found == wanted) | (np.isnan(found) & np.isnan(wanted))
    return np.where(same, 0.0, np.where(np.isnan(excess), np.inf, excess))
