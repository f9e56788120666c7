"""Finds results that depend on earlier calls, as those of a kernel with a stale cache do."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from phikernels.dispatcher.verification import by_label
from phikernels.errors import InvalidArgumentError
from phikernels.registry.places import kind_of
from phikernels.tensors.base import Tensor, same_content
from phikernels.testing import isolation
from phikernels.testing.backward import rebuilt
from phikernels.testing.calls import Invocation, Target
from phikernels.testing.cases import Case
from phikernels.testing.guards import Arena
from phikernels.testing.inspection import FIRST, Fault
from phikernels.testing.questions import Question, posed
from phikernels.testing.rounding import Rounding
from phikernels.testing.variations import inputs
from phikernels.testing.variations.patterns import Pattern

UPDATED = "after an update in place"
OTHER_VALUES = "after a call with other values of the same shape"
# Each update costs a run of the oracle, so a case with more elements or more inputs has them updated all at once.
MANY_ELEMENTS = 2**18
MANY_INPUTS = 6
# New memory starts this far into its buffer, so that its address is none that a cache has seen.
ELSEWHERE = 256


def stale_result(case: Case, first: Invocation, target: Target, is_backward: bool, omitted: set[str]) -> Fault | None:
    """Run `first`, and then calls of the same shapes with other values: in its memory, and in new memory."""
    arena = Arena(target.place, FIRST.poison, omitted)

    def admitted(call: Invocation, shift: int = 0) -> Invocation:
        return call.to(target.place).mapped(lambda name, label, value: arena.admit(label, value, shift=shift))

    def problem_in(question: Question, staged: Invocation) -> str | None:
        isolation.still_running()
        found = by_label(staged.run(target))
        return Rounding(question.call, target).unexplained(found, by_label(question.expected))

    staged, question = admitted(first), None
    staged.run(target)
    for question in _successors(case, target, is_backward):
        staged = _overwritten(staged, admitted(question.call))
        if problem := problem_in(question, staged):
            condition = OTHER_VALUES if problem_in(question, admitted(question.call, ELSEWHERE)) else UPDATED
            return replace(first, note=condition), problem
    if question and (problem := problem_in(question, admitted(question.call, ELSEWHERE))):
        return replace(first, note=OTHER_VALUES), problem
    return None


def _successors(case: Case, target: Target, is_backward: bool) -> Iterator[Question]:
    """Change one input after another, and then only one element of each, which a cache's fingerprint may miss."""
    root, rng = case.root, np.random.default_rng(1)
    names = inputs.free_inputs(root)
    groups = [names] if root.size > MANY_ELEMENTS or len(names) > MANY_INPUTS else [[name] for name in names]

    def asked(changed: Case) -> Question | None:
        whole = rebuilt(case, changed, target)
        question = posed(whole, target, is_backward=is_backward) if whole else None
        return question if question and question.call.decide(target).kernel else None

    for group in groups:
        redrawn = inputs.with_values(root, group, rng)
        has_indices = not set(group).isdisjoint(inputs.holders_of_indices(root))
        patterns = [Pattern.SHUFFLED, Pattern.SKEWED] if has_indices else []
        for changed in [*(inputs.with_pattern(redrawn, group, each, rng) for each in patterns), redrawn]:
            if question := asked(changed):
                root = changed
                yield question
    if question := asked(inputs.with_one_element_of(root, inputs.with_values(root, names, rng))):
        yield question


def _overwritten(old: Invocation, new: Invocation) -> Invocation:
    """Return the call `new`, with its values written into the tensors of `old` wherever they fit."""
    tensors = old.labelled

    def reused(name: str, label: str, value: Tensor) -> Tensor:
        kept = tensors.get(label)
        if kept is None or kept.meta != value.meta:
            return value
        try:
            kind_of(value.place).assign(kept.data, value.data)
        except InvalidArgumentError:
            return value
        return kept if all(map(same_content, kept._structure, value._structure)) else value.with_values(kept.data)

    return new.mapped(reused)
