"""Derives a gradient op's calls from a case of its forward op."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from phikernels.core.dtypes import is_floating
from phikernels.gradients import gradient_call, gradient_op
from phikernels.tensors.conversion import tensor
from phikernels.tensors.rulebooks import Rulebook
from phikernels.testing.calls import Call, Outputs, place_of
from phikernels.testing.cases import Case, is_valid, labelled
from phikernels.testing.samples.draws import Draws


def forward_call(case: Case) -> Call:
    return Call(case.op, case.inputs, case.attrs)


def is_finite(case: Case) -> bool:
    return all(np.isfinite(value.data).all() for value in case.inputs if value is not None)


def with_out_grad(case: Case, outputs: Outputs) -> Case:
    """A case with NaN or infinite inputs gets an infinite gradient too, which must reach only the winners."""
    out = outputs.get(case.op.outputs[0])
    if case.out_grad is not None or out is None:
        return case
    out_grad = Draws(out.dtype, seed=2).values(*out.data.shape)
    if is_floating(out.dtype) and not is_finite(case):
        out_grad.flat[::7] = np.inf
    return replace(case, out_grad=labelled(tensor(out_grad), case.key_tensor.layout))


def backward_call(case: Case, outputs: Outputs) -> Call | None:
    """The call that a pullback makes; None if the forward kept too little for one, as it does for inference."""
    backward = gradient_op(case.op)
    saved = {name: outputs.get(name) for name in case.op.outputs}
    saved |= dict(zip(case.op.inputs, case.inputs, strict=True)) | {"out_grad": case.out_grad}
    tensors, attrs = gradient_call(backward, saved, forward_call(case).analyse().attrs)
    call = Call(backward, tuple(tensors), attrs)
    return call if None not in tensors or _is_valid(call) else None


def _is_valid(call: Call) -> bool:
    return is_valid(call.op, call.tensors, call.attrs)


def variants(case: Case, call: Call, backend: str) -> Iterator[Call]:
    """The other ways to ask for the same gradient."""
    for name, value in call.named.items():
        if isinstance(value, Rulebook):
            yield from _with_own_rulebook(case, call, name, backend)
            table = value.numpy()
            yield call.replacing(name, tensor(table.copy()), f"with {name} as a plain table")
            shuffled = np.random.default_rng(0).permutation(table, axis=1).astype(np.int64, order="C")
            yield call.replacing(name, tensor(shuffled), f"with {name} as a plain table in no order")
    lean = call
    for name in call.named:
        if name in case.op.outputs and name in call.op.optional_inputs and _is_valid(lean.replacing(name, None)):
            lean = lean.replacing(name, None, "without the forward's optional outputs")
    if lean is not call:
        yield lean


def _with_own_rulebook(case: Case, call: Call, name: str, backend: str) -> list[Call]:
    # A forward kernel that is missing or raises is its own check's business.
    with contextlib.suppress(Exception):
        own = forward_call(case).to(place_of(backend)).run(backend)[name]
        return [call.replacing(name, own, f"with the {name} from {backend}")]
    return []
