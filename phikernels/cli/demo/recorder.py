"""Runs the network's ops, and keeps for each what served it, how long it took and how far it is from `reference`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import phikernels as phi
from phikernels.core.dtypes import is_floating
from phikernels.dispatcher.calls import as_tuple
from phikernels.dispatcher.tracing import TraceRecord
from phikernels.gradients import backward_plan
from phikernels.registry.discovery import find_op
from phikernels.registry.links import Role
from phikernels.registry.schema import Attrs
from phikernels.tensors.comparison import difference


@dataclass
class Record:
    purpose: str
    key: phi.KernelKey
    seconds: float
    fallback: bool
    # The shape of the first output's values.
    shape: tuple[int, ...]
    # The largest error as a share of the largest value; None if the call was not compared.
    error: float | None = None
    disagreement: str | None = None


class Recorder:
    """One pass through the network. With `compare`, each call is repeated by `reference` on the very same inputs."""

    def __init__(self, *, compare: bool) -> None:
        self.compare = compare
        self.records: list[Record] = []

    def call(self, purpose: str, op: str, *tensors: Any, **attrs: Any) -> Any:
        with phi.trace() as calls:
            outputs = phi.dispatch(op, *tensors, **attrs)
        self._record(purpose, calls[-1], as_tuple(outputs), tensors, attrs)
        return outputs

    def vjp(self, purpose: str, op: str, *tensors: Any, **attrs: Any) -> tuple[Any, Callable[[Any], Any]]:
        """Call `phi.vjp`, and return a pullback that is recorded too. The op has one differentiable output."""
        with phi.trace() as calls:
            outputs, pullback = phi.vjp(op, *tensors, **attrs)
        self._record(purpose, calls[-1], as_tuple(outputs), tensors, attrs)
        forward = find_op(op)
        plan = backward_plan(forward, forward.defaults | attrs)
        taken = {name: attrs[name] for name in plan.attributes if name in attrs}
        saved = {
            Role.INPUT: dict(zip(forward.inputs, tensors, strict=True)),
            Role.OUTPUT: dict(zip(forward.outputs, as_tuple(outputs), strict=True)),
        }

        def recorded_pullback(out_grad: Any) -> Any:
            with phi.trace() as calls:
                gradients = pullback(out_grad)
            found = [gradients[forward.inputs.index(name.removesuffix("_grad"))] for name in plan.op.outputs]
            arguments = [out_grad if role is Role.GRADIENT else saved[role][name] for role, name in plan.sources]
            self._record(purpose, calls[-1], found, arguments, taken)
            return gradients

        return outputs, recorded_pullback

    def _record(
        self, purpose: str, call: TraceRecord, found: Sequence[Any], tensors: Sequence[Any], attrs: Attrs
    ) -> None:
        record = Record(purpose, call.key, call.seconds, call.fallback, found[0].values.shape)
        self.records.append(record)
        if self.compare and call.key.backend != "reference":
            with phi.options(backends=["reference"]):
                expected = as_tuple(phi.dispatch(call.key.op, *tensors, **attrs))
            problems = map(difference, find_op(call.key.op).outputs, found, expected)
            record.disagreement = next(filter(None, problems), None)
            record.error = float(np.max(list(map(_relative_error, found, expected))))


def _relative_error(found: phi.Tensor | None, expected: phi.Tensor | None) -> float:
    """Measure floating values only. Indices, counts and rulebooks are either right or a disagreement."""
    if found is None or expected is None or not is_floating(expected.dtype):
        return 0.0
    actual, wanted = found.values.numpy(), expected.values.numpy()
    if actual.shape != wanted.shape:
        return np.inf
    return float(np.abs(actual - wanted).max()) / (float(np.abs(wanted).max()) or 1.0)
