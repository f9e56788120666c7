"""The third step of a call: decides which kernel serves it, and records why the others do not. It runs no kernel."""

import functools
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import NamedTuple, TypeAlias

import numpy as np

from phikernels.core import lists
from phikernels.dispatcher import transforms
from phikernels.dispatcher.analysis import Analysis
from phikernels.dispatcher.candidates import Candidate, Favourite, Key, order_for, preferred, unusable
from phikernels.dispatcher.explanations import Cause, Explanation, Rejection
from phikernels.dispatcher.settings import Settings
from phikernels.errors import InvalidArgumentError
from phikernels.registry import discovery
from phikernels.registry.entries import COMPOSITE, Kernel
from phikernels.registry.schema import Op
from phikernels.registry.signatures import accepted_by, attributes_of
from phikernels.registry.tables import registry


class Answer(NamedTuple):
    """What a kernel's `supports` said about a call, and the function that asks it again."""

    kernel: Kernel
    ask: Callable[[], str | None]
    reason: str | None


Answers: TypeAlias = dict[Kernel, Answer]


def resolve(
    analysis: Analysis,
    settings: Settings,
    answers: Answers | None = None,
    among: Callable[[Kernel], bool] | None = None,
) -> Explanation:
    """Decide a call.

    answers: what `supports` functions have said about this call already. Those that are asked now are added.
    among: ignore every kernel for which this is false.
    """
    op, known = analysis.op, {} if answers is None else answers
    key, favourites = Key(op, analysis.place, analysis.key.layout, analysis.key.dtype), preferred(op, settings)
    if settings.tuned and (choice := settings.tuned.choice_for(analysis)):
        favourites += (Favourite(choice.backend, choice.variant, f"it is tuned in {settings.tuned.path}", True),)
    # A batch of another size needs a plan of its own, but it is seldom decided differently.
    situation = None if among else (resolve, key, settings, favourites, _without_sizes(analysis))
    with registry.lock:
        decision: Explanation | None = registry.derived.get(situation)
        if decision is None:
            decision = _decide(key, settings, favourites, lambda kernel: _declined(analysis, kernel, known), among)
            needed = transforms.needed(analysis, decision.kernel, decision.runs_on) if decision.kernel else ()
            decision = replace(decision, key_argument=analysis.key_argument, transforms=needed)
            if situation and _holds_for_any_size(decision, op):
                registry.derived[situation] = decision
    return decision


def _without_sizes(analysis: Analysis) -> Hashable:
    """Return all that `transforms` reads of a call."""
    arguments = [
        (label, form.meta.layout, form.meta.dtype, form.meta.ndim, form.meta.sparse_dims, form.place, form.packed)
        for _, label, form in lists.labelled(analysis.op.inputs, analysis.forms)
    ]
    return analysis.key_argument, *analysis.ranges, *arguments


def _holds_for_any_size(decision: Explanation, op: Op) -> bool:
    """Say whether the decision was made without looking at a size or at an attribute's value."""
    kernel, has_declined = decision.kernel, any(each.cause is Cause.DECLINED for each in decision.rejected)
    if kernel is None or kernel.supports or has_declined or not decision.repeatable:
        return False
    return len(attributes_of(kernel, op)) == len(op.defaults)


def resolve_key(key: Key, settings: Settings) -> Explanation:
    """Decide for any call with this key that no kernel declines and no tuned choice matches."""
    return _decide(key, settings, preferred(key.op, settings), lambda kernel: None, None)


def _decide(
    key: Key,
    settings: Settings,
    favourites: tuple[Favourite, ...],
    declined: Callable[[Kernel], str | None],
    among: Callable[[Kernel], bool] | None,
) -> Explanation:
    winner: Candidate | None = None
    rejected: list[Rejection] = []
    with registry.lock:
        order = order_for(key, settings.backends, favourites)
        for candidate in order:
            if isinstance(candidate, Rejection):
                rejected.append(candidate)
            elif among and not among(candidate.kernel):
                continue
            elif winner:
                rejected.append(_rejection(candidate, _outranked(candidate, winner, settings), Cause.NOT_TRIED))
            elif rejection := _objection(candidate, settings, declined):
                rejected.append(rejection)
            else:
                winner = candidate
        is_settled = discovery.is_settled()
    on_offer = [each.kernel for each in order if isinstance(each, Candidate)]
    absent = [each for each in favourites if each.is_exact and not any(map(each.names, on_offer))]
    op = key.op
    return Explanation(
        op.name,
        (*op.inputs, *op.outputs)[op.key_position],
        key.place,
        key.layout,
        key.dtype,
        tuple(rejected),
        kernel=winner.kernel if winner else None,
        runs_on=winner.place if winner else key.place,
        fallback=bool(winner and winner.is_fallback),
        repeatable=is_settled,
        chosen_by=winner.favourite.reason if winner and winner.favourite else None,
        absent_choice="/".join(filter(None, absent[0][:2])) if absent and not settings.backends else None,
    )


def _rejection(candidate: Candidate, reason: str, cause: Cause) -> Rejection:
    variant = candidate.kernel.variant
    return Rejection(candidate.backend.name, reason if variant is None else f"variant {variant} {reason}", cause)


def _outranked(loser: Candidate, winner: Candidate, settings: Settings) -> str:
    best, backend = winner.backend, loser.backend
    if winner.favourite and loser.favourite is not winner.favourite:
        return f"comes after {winner.kernel.label}, because {winner.favourite.reason}"
    if backend is best:
        return _outranked_within_backend(loser.kernel, winner.kernel)
    if settings.backends:
        return f"comes after {best.name} among the chosen backends"
    if loser.is_fallback and not winner.is_fallback:
        return "is only a fallback on the host"
    if backend is COMPOSITE or best is COMPOSITE:
        return "comes after the place's own backends" if backend is COMPOSITE else "comes after composite kernels"
    if backend.priority == best.priority:
        return f"ties with {best.name} at priority {best.priority}, and comes later by name"
    return f"has priority {backend.priority}, below {best.name}'s {best.priority}"


def _outranked_within_backend(loser: Kernel, winner: Kernel) -> str:
    if loser.key != winner.key:
        layout = "any layout" if str(loser.key.layout) == "any" else loser.key.layout
        return f"its kernel for {layout} comes after the one for {winner.key.layout}"
    if loser.variant == winner.variant:
        return "has an earlier kernel, which the winner overrides"
    if loser.priority == winner.priority:
        return f"ties with {winner.label} at priority {winner.priority}, and comes later by name"
    return f"has priority {loser.priority}, below {winner.label}'s {winner.priority}"


def _objection(candidate: Candidate, settings: Settings, declined: Callable[[Kernel], str | None]) -> Rejection | None:
    if candidate.is_fallback and settings.fallback == "error":
        return _rejection(candidate, "would need a copy to the host, and fallback is off", Cause.FALLBACK_OFF)
    if cannot_run := unusable(candidate.backend):
        return cannot_run
    if reason := declined(candidate.kernel):
        return _rejection(candidate, f"declines: {reason}", Cause.DECLINED)
    return None


def _declined(analysis: Analysis, kernel: Kernel, answers: Answers) -> str | None:
    op, attrs = analysis.op, analysis.attrs
    taken = accepted_by(kernel, op, attrs)
    for name in attrs:
        # A kernel finds the place in its context, so it need not take that attribute.
        if name not in taken and name != op.annotations.place_attribute and not _is_default(analysis, name):
            return f"it has no attribute {name}, so it cannot honour {name}={attrs[name]!r}"
    if reason := transforms.impossible(analysis, kernel):
        return reason
    if kernel.supports is None:
        return None
    if kernel not in answers:
        named = {name: attrs[name] for name in attributes_of(kernel, op, "supports")}
        ask = functools.partial(kernel.supports, *analysis.metas, **named)
        answers[kernel] = Answer(kernel, ask, ask_supports(kernel, ask))
    return answers[kernel].reason


def ask_supports(kernel: Kernel, ask: Callable[[], str | None]) -> str | None:
    try:
        return ask()
    except Exception as error:
        error.add_note(f"raised by `supports` of the kernel {kernel}")
        raise


def _is_default(analysis: Analysis, name: str) -> bool:
    """Compare in canonical form, where `axis=-1` is the last axis and `paddings=0` is three zeros."""
    op, attrs = analysis.op, analysis.attrs
    try:
        default = op.canonical(analysis.metas, attrs | {name: op.defaults[name]})[name]
    except InvalidArgumentError:
        return False
    return default is attrs[name] or bool(np.array_equal(default, attrs[name]))
