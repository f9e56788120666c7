"""Derives a gradient op's calls from the cases of its forward op."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from phikernels.core import lists
from phikernels.core.dtypes import DType
from phikernels.gradients import Blank, Keep, backward_plan
from phikernels.registry.links import Role, link_of
from phikernels.registry.schema import Op
from phikernels.registry.tables import registry
from phikernels.tensors.base import Tensor
from phikernels.tensors.comparison import is_complex, is_inexact
from phikernels.tensors.conversion import tensor
from phikernels.tensors.rulebooks import Rulebook
from phikernels.testing.calls import ANY_VARIANT, Answers, Invocation, Results, Target
from phikernels.testing.cases import Case, labelled, sample_cases
from phikernels.testing.samples.draws import Draws


def forwards_of(backward: Op) -> list[Op]:
    return [op for op in registry.ops.values() if op.grad and registry.op_named(op.grad) is backward]


def all_cases(op: Op, dtype: DType, tested: Target, seen: tuple[Op, ...] = ()) -> Iterator[Case]:
    """Yield an op's samples and, if it is a gradient op, the calls that its forward ops' cases lead to."""
    yield from sample_cases(op, dtype)
    for forward in forwards_of(op) if op not in seen else ():
        for case in all_cases(forward, dtype, tested, (*seen, op)):
            if derived := _gradient_case(case, case.call.answers(tested)):
                yield derived


def _gradient_case(case: Case, answers: Answers | None) -> Case | None:
    if answers is None:
        return None
    case = with_upstream(case, answers.results)
    if (call := backward_call(case, answers.results)) is None:
        return None
    return Case(call.op, call.tensors, call.attrs, {}, case.differentiable, generated=case.generated, origin=case)


def rebuilt(case: Case, root: Case, tested: Target) -> Case | None:
    """Derive a case from `root`, as `case` was derived from its own."""
    if case.origin is None:
        return root
    forward = rebuilt(case.origin, root, tested)
    return forward and _gradient_case(forward, forward.call.answers_if_valid(tested))


def with_upstream(case: Case, outputs: Results) -> Case:
    """Draw a gradient for each differentiable output that has none. One that the case has is cut down to fit.

    A case with NaN or infinite inputs gets infinite gradients too, which must reach only the winners.
    """
    seeds, layout = itertools.count(2), case.call.analysis.key.layout

    def drawn(out: Tensor) -> Tensor:
        draws, shape = Draws(out.dtype, seed=next(seeds)), out.data.shape
        if is_complex(out.dtype):
            values = np.asarray(draws.rng.standard_normal((*shape, 2)) @ [1, 1j]).astype(out.dtype)
        else:
            values = draws.values(*shape)
        if is_inexact(out.dtype) and not is_complex(out.dtype) and not case.is_finite:
            values.flat[::7] = np.inf
        return labelled(tensor(values), layout)

    def fitted(out: Any, given: Any) -> Any:
        if isinstance(out, list) and isinstance(given, list) and len(out) == len(given):
            return list(map(fitted, out, given))
        if not isinstance(out, Tensor) or not isinstance(given, Tensor) or given.data.ndim != out.data.ndim:
            return lists.mapped(drawn, out)
        part = given.data[(*map(slice, out.data.shape), ...)]
        return given.with_values(part.copy()) if part.shape == out.data.shape else drawn(out)

    upstream = {name: fitted(outputs.get(name), case.upstream.get(name)) for name in link_of(case.op).differentiable}
    return replace(case, upstream=upstream if case.generated else upstream | {**case.upstream})


def backward_call(case: Case, outputs: Mapping[str, Any], needs: tuple[bool, ...] | None = None) -> Invocation | None:
    """Return the call that a pullback makes, or None if the forward kept too little for one, as in inference.

    The case and the outputs may hold Metas in place of tensors. `needs` says which inputs need a gradient.
    """
    op, attrs = case.op, case.call.analysis.attrs
    plan = backward_plan(op, attrs, needs)

    def save(value: Any, keep: Keep) -> Any:
        return lists.mapped(lambda each: each.values, value) if keep is Keep.GRADIENT else value

    kept = plan.kept(case.inputs, list(map(outputs.get, op.outputs)), save)
    arguments = plan.arguments(kept, list(map(case.upstream.get, op.outputs)), _zeros)
    call = Invocation(plan.op, tuple(arguments), plan.attrs(attrs))
    return call if all(each is not None for each in call.tensors) or call.is_valid() else None


def gradient_outline(metas: Invocation) -> Invocation | None:
    """Do as `backward_call` for a call that has Metas for tensors."""
    op = metas.op
    outputs = dict(zip(op.outputs, metas.analysis.outputs, strict=True))
    upstream = {name: lists.mapped(lambda meta: meta.values, outputs[name]) for name in link_of(op).differentiable}
    return backward_call(Case(op, metas.tensors, metas.attrs, upstream), outputs)


def _zeros(like: Any) -> Any:
    return lists.mapped(lambda each: Blank.of(each).zeros() if isinstance(each, Tensor) else each, like)


def with_masks(case: Case, outputs: Results) -> Iterator[Invocation]:
    """Yield the calls for one input's gradient alone, and for all but one, as a model with frozen weights makes."""
    positions = backward_plan(case.op, case.call.analysis.attrs).gradients
    wanted = [at for at, position in enumerate(positions) if position is not None and case.inputs[at] is not None]
    for size in sorted({1, len(wanted) - 1}) if len(wanted) > 1 else ():
        for chosen in itertools.combinations(wanted, size):
            if call := backward_call(case, outputs, tuple(at in chosen for at in range(len(positions)))):
                names = " and ".join(case.op.inputs[at] for at in chosen)
                yield replace(call, note=f"when no gradient is needed but that of {names}")


def equivalents(case: Case, call: Invocation, tested: Target) -> Iterator[Invocation]:
    """Yield the other ways to ask for the same gradients."""
    lean = call
    for (name, value), source in zip(call.named.items(), link_of(case.op).sources, strict=True):
        if isinstance(value, Rulebook):
            if source.role is Role.OUTPUT and (own := _own_output(case, source.name, tested.backend)) is not None:
                yield call.replacing(name, own, f"with the {name} from {tested.backend}")
            table = value.numpy()
            yield call.replacing(name, tensor(table.copy()), f"with {name} as a plain table")
            shuffled = np.random.default_rng(0).permutation(table, axis=1).astype(np.int64, order="C")
            yield call.replacing(name, tensor(shuffled), f"with {name} as a plain table in no order")
        if value is not None and source.role is Role.OUTPUT and name in call.op.annotations.optional_inputs:
            leaner = lean.replacing(name, None, "without the forward's optional outputs")
            lean = leaner if leaner.is_valid() else lean
    if lean is not call:
        yield lean


def _own_output(case: Case, name: str, backend: str) -> Any:
    target = Target(backend, ANY_VARIANT)
    # A forward kernel that is missing or raises is reported by its own check.
    with contextlib.suppress(Exception):
        return case.call.copied().to(target.place).run(target)[name]
    return None


def with_unused_outputs(case: Case, call: Invocation) -> Iterator[tuple[Invocation, Invocation]]:
    """Yield each call that leaves out one optional gradient, and the call with zeros there, which must agree."""
    link = link_of(case.op)
    for (name, value), source in zip(call.named.items(), link.sources, strict=True):
        is_optional = source.role is Role.GRADIENT and name in call.op.annotations.optional_inputs
        if is_optional and value is not None and len(link.differentiable) > 1:
            without = call.replacing(name, None, f"without {name}, which then counts as zeros")
            if without.is_valid():
                yield without, call.replacing(name, _zeros(value))
