"""Checks a gradient against central differences of its forward op.

Ties and kinks have no derivative. They are found output by output, where the slopes to the left and to the right
differ, and those outputs get no upstream gradient. So samples need not avoid them.

All the differentiable outputs count as one vector of real numbers. A complex number is two of them, which gives the
convention for complex gradients that PHI and torch use.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from phikernels.core import lists
from phikernels.dispatcher.verification import by_label
from phikernels.registry.links import link_of
from phikernels.tensors.base import Tensor
from phikernels.tensors.comparison import is_complex, is_inexact, tolerance_for, widened
from phikernels.testing.backward import backward_call
from phikernels.testing.calls import Invocation, Results, Target
from phikernels.testing.cases import Case

# With two, a tie is missed only if the tied values move alike in both.
DIRECTIONS = 2
# The real and the complex dtype in which the forward op is run, the better pair first.
PRECISIONS = (("float64", "complex128"), ("float32", "complex64"))


class Slopes(NamedTuple):
    """How the outputs change as one input moves along `direction`. `gradient` labels that input's gradient."""

    gradient: str
    direction: NDArray[Any]
    central: NDArray[Any]
    smooth: NDArray[Any]


class Verdict(NamedTuple):
    compared: bool
    fault: str | None = None


class _Forward:
    """The forward op near one point, in high precision."""

    def __init__(self, call: Invocation, oracle: Target, results: Results) -> None:
        self.call, self.oracle = call, oracle
        outputs = _differentiable(call, results)
        self.centre = _vector(each.data for each in outputs)
        inputs = (each for each in call.labelled.values() if is_inexact(each.dtype))
        # An attribute may fix the dtype of an output, which then is less precise than the inputs.
        sizes = (each.dtype.itemsize // (1 + is_complex(each.dtype)) for each in (*outputs, *inputs))
        self.epsilon = {8: 2.0**-52, 4: 2.0**-23}.get(min(sizes, default=0), 0.0)
        self.step = self.epsilon ** (1 / 3)
        # The size of the outputs, for ops whose outputs are all small.
        self.unit = min(1.0, np.abs(self.centre[np.isfinite(self.centre)]).max(initial=0) or 1.0)

    def slopes(self, label: str, gradient: str, rng: np.random.Generator) -> Slopes:
        value, centre, step = self.call.labelled[label], self.centre, self.step
        shape = (*value.data.shape, 1 + is_complex(value.dtype))
        # Never near 0, so that every element crosses any kink that it sits on.
        parts = rng.uniform(0.5, 1.5, shape) * rng.choice([-1, 1], shape)
        direction = (parts.view(np.complex128) if is_complex(value.dtype) else parts)[..., 0]
        ahead, behind = (self._moved(label, move * direction) for move in (step, -step))
        if not ahead.shape == behind.shape == centre.shape:
            return Slopes(gradient, direction, centre, np.zeros(centre.shape, bool))
        with np.errstate(all="ignore"):
            right, left = (ahead - centre) / step, (centre - behind) / step
            central = (right + left) / 2
            smooth = np.abs(right - left) <= 10 * step * (self.unit + np.abs(central))
        return Slopes(gradient, direction, central, smooth)

    def _moved(self, moving: str, move: NDArray[Any]) -> NDArray[Any]:
        def moved(name: str, label: str, value: Tensor) -> Tensor:
            return value.with_values(np.array(value.data + move if label == moving else value.data, value.dtype))

        return _vector(each.data for each in _differentiable(self.call, self.call.mapped(moved).run(self.oracle)))


def against_differences(case: Case, outputs: Results, tested: Target) -> Verdict:
    """Compare the gradients for `case` with differences. `outputs` are the forward's, in the case's own dtype."""
    applies = case.differentiable and case.is_finite and not case.op.random
    forward = _widest(case.call, tested) if applies else None
    if forward is None or not forward.epsilon:
        return Verdict(compared=False)
    rng = np.random.default_rng(0)
    slopes = [forward.slopes(*labels, rng) for labels in _with_gradients(forward.call) for _ in range(DIRECTIONS)]
    smooth = np.logical_and.reduce([np.isfinite(forward.centre), *(each.smooth for each in slopes)])
    weights = _vector(each.data for each in _differentiable(case.call, {**case.upstream}))
    if not slopes or not smooth.any() or weights.shape != smooth.shape:
        return Verdict(compared=False)

    backward = backward_call(_only_where(case, smooth), outputs)
    assert backward is not None
    gradients, weights = by_label(backward.copied().run(tested)), weights[smooth]
    rounding = 8 * forward.epsilon / forward.step * np.linalg.norm(weights * forward.centre[smooth])
    slopes = [each for each in slopes if each.gradient in gradients]
    for label, direction, central, _ in slopes:
        gradient = gradients[label]
        claimed, measured = _vector([gradient.data]) * _vector([direction]), weights * central[smooth]
        tolerance = max(2 * tolerance_for(gradient.dtype, backward.op.tolerance), 1000 * forward.step**2)
        allowed = rounding + tolerance * np.max([np.linalg.norm(claimed), np.linalg.norm(measured), forward.unit])
        if not abs(claimed.sum() - measured.sum()) <= allowed:
            return Verdict(
                compared=True,
                fault=f"{label} gives a slope of {claimed.sum():.8g} along a random direction, "
                f"but finite differences of {case.op.name} give {measured.sum():.8g}",
            )
    return Verdict(compared=bool(slopes))


def _widest(call: Invocation, tested: Target) -> _Forward | None:
    for dtypes in PRECISIONS:
        wide = _cast(call, dtypes)
        if wide.is_valid() and (answers := wide.answers(tested)):
            return _Forward(wide, *answers)
    return None


def _cast(call: Invocation, dtypes: tuple[str, str]) -> Invocation:
    return call.mapped(lambda name, label, x: x.astype(dtypes[is_complex(x.dtype)]) if is_inexact(x.dtype) else x)


def _with_gradients(call: Invocation) -> Iterator[tuple[str, str]]:
    """Yield the label of each input that has a gradient, and the label of that gradient."""
    gradients = link_of(call.op).backward.outputs
    for name, label, value in call.arguments():
        if f"{name}_grad" in gradients and is_inexact(value.dtype):
            yield label, label.replace(name, f"{name}_grad", 1)


def _differentiable(call: Invocation, by_output: Results) -> list[Tensor]:
    members = (each for name in link_of(call.op).differentiable for each in lists.members(by_output.get(name)))
    return [each for each in members if is_inexact(each.dtype)]


def _vector(arrays: Iterable[NDArray[Any]]) -> NDArray[Any]:
    return np.concatenate([np.zeros(0), *(widened(np.ravel(each)).view(np.float64) for each in arrays)])


def _only_where(case: Case, kept: NDArray[Any]) -> Case:
    """Zero the upstream gradients wherever `kept`, which follows their vector, is false."""
    start = 0

    def masked(gradient: Tensor) -> Tensor:
        nonlocal start
        if not is_inexact(gradient.dtype):
            return gradient
        values = widened(np.ravel(gradient.data))
        parts = values.view(np.float64)
        parts[~kept[start : start + parts.size]] = 0
        start += parts.size
        return gradient.with_values(values.reshape(gradient.data.shape).astype(gradient.dtype))

    names = link_of(case.op).differentiable
    return replace(case, upstream={name: lists.mapped(masked, case.upstream.get(name)) for name in names})
