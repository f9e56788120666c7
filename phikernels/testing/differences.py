"""Checks a gradient against central differences of its forward op.

Ties and kinks have no derivative. They are found output by output, where the slopes to the left and to the right
differ, and those outputs get no upstream gradient. So samples need not avoid them.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from phikernels.core.dtypes import DType, is_floating
from phikernels.gradients import gradient_op
from phikernels.tensors.comparison import TOLERANCES
from phikernels.tensors.conversion import tensor
from phikernels.testing.backward import backward_call, forward_call, is_finite
from phikernels.testing.calls import Call, Outputs
from phikernels.testing.cases import Case

# With two, a tie is missed only if the tied values move alike in both.
DIRECTIONS = 2


class Slopes(NamedTuple):
    """How each element of the first output changes as one input moves along `direction`."""

    name: str
    direction: NDArray[Any]
    central: NDArray[Any]
    smooth: NDArray[Any]


class Verdict(NamedTuple):
    compared: bool
    fault: str | None = None


def against_differences(case: Case, outputs: Outputs, backend: str) -> Verdict:
    found = _widest(forward_call(case), backend) if case.differentiable and is_finite(case) else None
    if found is None or case.out_grad is None:
        return Verdict(compared=False)
    forward, dtype = found
    epsilon = float(np.finfo(dtype).eps)
    step, centre = epsilon ** (1 / 3), _first_output(forward, backend)
    gradient_names, rng = gradient_op(case.op).outputs, np.random.default_rng(0)
    moved = [n for n, value in forward.named.items() if f"{n}_grad" in gradient_names and is_floating(value.dtype)]
    slopes = [_slopes(forward, backend, name, centre, step, rng) for name in moved for _ in range(DIRECTIONS)]
    smooth = np.logical_and.reduce([np.isfinite(centre), *(each.smooth for each in slopes)])
    if not slopes or not smooth.any():
        return Verdict(compared=False)

    upstream = np.where(smooth, case.out_grad.data.astype(np.float64), 0)
    backward = backward_call(replace(case, out_grad=tensor(upstream, dtype=case.out_grad.dtype)), outputs)
    assert backward is not None
    gradients = backward.answers(backend)
    rounding = 8 * epsilon / step * np.linalg.norm((upstream * centre)[smooth])
    for name, direction, central, _ in slopes:
        if (gradient := gradients[f"{name}_grad"]) is None:
            continue
        claimed, measured = gradient.data.astype(np.float64) * direction, (upstream * central)[smooth]
        tolerance = max(2 * TOLERANCES.get(gradient.dtype.name, 0), 1000 * step**2)
        allowed = rounding + tolerance * np.max([np.linalg.norm(claimed), np.linalg.norm(measured), 1])
        if not abs(claimed.sum() - measured.sum()) <= allowed:
            return Verdict(
                compared=True,
                fault=f"{name}_grad gives a slope of {claimed.sum():.8g} along a random direction, "
                f"but finite differences of {case.op.name} give {measured.sum():.8g}",
            )
    return Verdict(compared=True)


def _widest(forward: Call, backend: str) -> tuple[Call, DType] | None:
    """The call in float64, or in float32 if it has no float64 kernel."""
    for dtype in map(np.dtype, ("float64", "float32")):
        widened = _cast(forward, dtype)
        if widened.oracle(backend):
            return widened, dtype
    return None


def _cast(call: Call, dtype: DType) -> Call:
    return call.mapped(lambda value: value.astype(dtype) if is_floating(value.dtype) else value)


def _first_output(call: Call, backend: str) -> NDArray[Any]:
    out = call.answers(backend)[call.op.outputs[0]]
    assert out is not None
    return np.asarray(out.data, np.float64)


def _slopes(
    forward: Call, backend: str, name: str, centre: NDArray[Any], step: float, rng: np.random.Generator
) -> Slopes:
    value = forward.named[name]
    # Never near 0, so that every element crosses any kink that it sits on.
    direction = np.asarray(rng.uniform(0.5, 1.5, value.data.shape) * rng.choice([-1, 1], value.data.shape))
    ahead, behind = (
        _first_output(forward.replacing(name, value.with_values(np.asarray(value.data + move, value.dtype))), backend)
        for move in (step * direction, -step * direction)
    )
    if not ahead.shape == behind.shape == centre.shape:
        return Slopes(name, direction, centre, np.zeros(centre.shape, bool))
    with np.errstate(all="ignore"):
        right, left = (ahead - centre) / step, (centre - behind) / step
        central = (right + left) / 2
        return Slopes(name, direction, central, np.abs(right - left) <= 10 * step * (1 + np.abs(central)))
