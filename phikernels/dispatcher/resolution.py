"""The third step of a call: decides which kernel serves it, and records why the others do not. It runs no kernel."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from phikernels.core import lists
from phikernels.core.caches import cache
from phikernels.core.devices import Place
from phikernels.core.dtypes import DType
from phikernels.core.layouts import Layout
from phikernels.core.metas import Meta
from phikernels.dispatcher import transforms
from phikernels.dispatcher.analysis import Analysis
from phikernels.dispatcher.candidates import Candidate, Favourite, Key, Order, order_for, preferred, unusable
from phikernels.dispatcher.explanations import Cause, Explanation, Rejection
from phikernels.dispatcher.settings import Settings
from phikernels.errors import InvalidArgumentError
from phikernels.registry import discovery
from phikernels.registry.entries import COMPOSITE, Kernel
from phikernels.registry.schema import Op
from phikernels.registry.signatures import attributes_of, lacking_from
from phikernels.registry.tables import registry
from phikernels.tensors.forms import form_with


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
    among: ignore every kernel for which this is false. Equal ones must give equal answers.
    """
    op, key, choice = analysis.op, analysis.key, settings.tuned.choice_for(analysis) if settings.tuned else None
    tuned = choice and (choice.backend, choice.variant)
    # A batch of another size needs a plan of its own, but it is seldom decided differently.
    outlines = []
    for form in analysis.forms:
        outlines.append(tuple([each.outline for each in form]) if type(form) is list else form and form.outline)
    asked = analysis.key_argument, key.layout, key.dtype, analysis.attrs.get(op.annotations.place_attribute or "")
    if decision := _for_any_size(registry.revision, op, settings, tuned, among, asked, (*analysis.ranges,), *outlines):
        return decision
    return _resolved(analysis, settings, tuned, functools.partial(_declined, analysis, answers), among)


class _DependsOnTheCall(Exception):
    """A kernel may decline because of a size, or of an attribute's value."""


@cache(1024, typed=False)
def _for_any_size(
    revision: int,
    op: Op,
    settings: Settings,
    tuned: tuple[str, str | None] | None,
    among: Callable[[Kernel], bool] | None,
    asked: tuple[str, Layout, DType, Place | None],
    indexes: tuple[str, ...],
    *outlines: Any,
) -> Explanation | None:
    """Decide without the sizes and the attributes, or return None if they matter."""
    forms = tuple(
        None if each is None else list(map(form_with, each)) if name in op.annotations.list_inputs else form_with(each)
        for name, each in zip(op.inputs, outlines, strict=True)
    )
    metas, (key_argument, layout, dtype, place) = tuple(lists.mapped(lambda f: f.meta, each) for each in forms), asked
    attrs, ranges = {op.annotations.place_attribute or "": place}, dict.fromkeys(indexes, range(0))
    outline = Analysis(op, forms, metas, attrs, (), ranges, key_argument, Meta((), dtype, layout, sparse_dims=0))

    def declined(kernel: Kernel) -> None:
        if kernel.supports or lacking_from(kernel, op) or transforms.impossible(outline, kernel):
            raise _DependsOnTheCall

    try:
        return _resolved(outline, settings, tuned, declined, among)
    except _DependsOnTheCall:
        return None


def _resolved(
    analysis: Analysis,
    settings: Settings,
    tuned: tuple[str, str | None] | None,
    declined: Callable[[Kernel], str | None],
    among: Callable[[Kernel], bool] | None,
) -> Explanation:
    op = analysis.op
    key, favourites = Key(op, analysis.place, analysis.key.layout, analysis.key.dtype), preferred(op, settings)
    if tuned and settings.tuned:
        favourites += (Favourite(*tuned, f"it is tuned in {settings.tuned.path}", True),)
    decision = _decide(key, settings, favourites, declined, among)
    needed = transforms.needed(analysis, decision.kernel, decision.runs_on) if decision.kernel else ()
    return replace(decision, key_argument=analysis.key_argument, transforms=needed)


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
        is_settled = discovery.is_settled()
        order = _order_for(registry.revision, key, settings.backends, favourites)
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
        if not is_settled:
            # A plugin is still loading, so the next call may be decided differently.
            registry.changed()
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
        chosen_by=winner.favourite.reason if winner and winner.favourite else None,
        absent_choice="/".join(filter(None, absent[0][:2])) if absent and not settings.backends else None,
    )


@cache(1024)
def _order_for(revision: int, key: Key, chosen: tuple[str, ...] | None, favourites: tuple[Favourite, ...]) -> Order:
    return order_for(key, chosen, favourites)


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
    if settings.deterministic and not candidate.kernel.deterministic:
        return _rejection(candidate, "is not deterministic, and determinism was asked for", Cause.DECLINED)
    if reason := declined(candidate.kernel):
        return _rejection(candidate, f"declines: {reason}", Cause.DECLINED)
    return None


def _declined(analysis: Analysis, answers: Answers | None, kernel: Kernel) -> str | None:
    op, attrs, answers = analysis.op, analysis.attrs, {} if answers is None else answers
    for name in lacking_from(kernel, op):
        if not _is_implied(analysis, name):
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


def _is_implied(analysis: Analysis, name: str) -> bool:
    """Compare in canonical form, where `axis=-1` is the last axis and `paddings=0` is three zeros."""
    op, attrs = analysis.op, analysis.attrs
    try:
        default = op.canonical(analysis.metas, attrs | {name: op.implied.get(name, op.defaults[name])})[name]
    except InvalidArgumentError:
        return False
    return default is attrs[name] or bool(np.array_equal(default, attrs[name]))
