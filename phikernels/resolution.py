"""Decides which kernel serves a call, and records why the others do not. It runs nothing."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from phikernels import discovery, registry, transforms
from phikernels.devices import CPU, Place
from phikernels.dtypes import DType
from phikernels.entries import Backend, Kernel, KernelKey
from phikernels.errors import BackendUnavailableError, InvalidArgumentError
from phikernels.explanations import Cause, Explanation, Rejection
from phikernels.forms import Form
from phikernels.layouts import Layout, serving
from phikernels.places import as_place
from phikernels.schema import Attrs, Metas, Op
from phikernels.settings import Settings
from phikernels.signatures import accepted, accepted_by


@dataclass(frozen=True)
class Arguments:
    """What a kernel may decline a call for, beyond its key."""

    forms: tuple[Form | None, ...]
    attrs: Attrs
    indices: Collection[str]

    @property
    def metas(self) -> Metas:
        return tuple(form.meta if form else None for form in self.forms)


class Candidate(NamedTuple):
    kernel: Kernel
    backend: Backend
    place: Place
    is_fallback: bool


def resolve(
    op: Op, place: Place, layout: Layout, dtype: DType, settings: Settings, arguments: Arguments | None = None
) -> Explanation:
    """The decision for a call, or without `arguments`, for any call with this key that no kernel declines."""
    winner: Candidate | None = None
    rejected: list[Rejection] = []
    asked_supports = False
    with registry.lock:
        for candidate in _order(op, place, layout, dtype, settings):
            if isinstance(candidate, Rejection):
                rejected.append(candidate)
            elif winner:
                rejected.append(_outranked(candidate, winner, settings))
            else:
                asked_supports |= candidate.kernel.supports is not None
                if rejection := _objection(op, candidate, settings, arguments):
                    rejected.append(rejection)
                else:
                    winner = candidate
    decision = Explanation(op.name, op.inputs[op.key_position], place, layout, dtype, tuple(rejected))
    if winner is None:
        return decision
    needed = transforms.needed(op, winner.kernel, arguments.forms, arguments.indices, winner.place) if arguments else ()
    return replace(
        decision,
        kernel=winner.kernel,
        runs_on=winner.place,
        transforms=needed,
        fallback=winner.is_fallback,
        repeatable=not asked_supports and discovery.is_settled(),
    )


def _order(op: Op, place: Place, layout: Layout, dtype: DType, settings: Settings) -> list[Candidate | Rejection]:
    """Every backend's kernels for a key, best first; for a backend with none, the reason."""
    key = (_order, op, place, layout, dtype, settings.backends)
    is_settled = discovery.is_settled()
    order: list[Candidate | Rejection] | None = registry.derived.get(key)
    if order is None:
        order = list(_candidates(op, place, layout, dtype, settings.backends))
        if is_settled:
            registry.derived[key] = order
    return order


def _candidates(
    op: Op, place: Place, layout: Layout, dtype: DType, chosen: tuple[str, ...] | None
) -> Iterator[Candidate | Rejection]:
    ranked = sorted(registry.backends.values(), key=lambda b: (not _is_at(b, place), -b.priority, b.name))
    names = chosen or [backend.name for backend in ranked if _is_at(backend, place) or _is_at(backend, CPU)]
    # All are loaded before any is read, since a plugin may add to one backend while loading another, or fail there.
    for name in names:
        discovery.load_kernels(name)
    for name in names:
        try:
            backend = discovery.find_backend(name)
            home = place if _is_at(backend, place) else as_place(backend.place)
        except (BackendUnavailableError, InvalidArgumentError) as error:
            yield Rejection(name, str(error), Cause.UNAVAILABLE)
            continue
        stacks = [registry.kernel_stacks.get(KernelKey(op.name, name, each, dtype)) for each in serving(layout)]
        for stack in filter(None, stacks):
            yield Candidate(stack[-1], backend, home, home != place and not chosen)
        if not any(stacks):
            # Whoever asks for a backend by name needs to know first that it cannot run at all.
            unusable = _unusable(backend) if chosen else None
            yield unusable or Rejection(name, _on_offer(op, name, layout), Cause.NO_KERNEL)
    for backend in ranked:
        if backend.name not in names:
            reason = "is not among the chosen backends" if chosen else f"runs on {backend.place}, not on {place}"
            yield Rejection(backend.name, reason, Cause.NOT_TRIED)


def _is_at(backend: Backend, place: Place) -> bool:
    name = backend.place.lower().partition(":")[0]
    kind = registry.place_kinds.get(name)
    return (kind.name if kind else name) == place.kind


def _on_offer(op: Op, backend: str, layout: Layout) -> str:
    keys = [key for key in registry.kernel_stacks if key.op == op.name and key.backend == backend]
    if dtypes := dict.fromkeys(str(key.dtype) for key in keys if key.layout in serving(layout)):
        return f"takes {', '.join(dtypes)}"
    if layouts := dict.fromkeys("any dense layout" if key.layout is Layout.ANY else str(key.layout) for key in keys):
        return f"takes {', '.join(layouts)}, not {layout}"
    return f"has no {op.name} kernel"


def _outranked(loser: Candidate, winner: Candidate, settings: Settings) -> Rejection:
    best, backend = winner.backend, loser.backend
    if backend is best:
        reason = f"its kernel for any layout comes after the one for {winner.kernel.key.layout}"
    elif settings.backends:
        reason = f"comes after {best.name} among the chosen backends"
    elif loser.is_fallback and not winner.is_fallback:
        reason = "is only a fallback on the host"
    elif backend.priority == best.priority:
        reason = f"ties with {best.name} at priority {best.priority}, and comes later by name"
    else:
        reason = f"has priority {backend.priority}, below {best.name}'s {best.priority}"
    return Rejection(backend.name, reason, Cause.NOT_TRIED)


def _objection(op: Op, candidate: Candidate, settings: Settings, arguments: Arguments | None) -> Rejection | None:
    name = candidate.backend.name
    if candidate.is_fallback and settings.fallback == "error":
        return Rejection(name, "would need a copy to the host, and fallback is off", Cause.FALLBACK_OFF)
    if unusable := _unusable(candidate.backend):
        return unusable
    if arguments and (reason := _declined(op, candidate.kernel, arguments)):
        return Rejection(name, f"declines: {reason}", Cause.DECLINED)
    return None


def _unusable(backend: Backend) -> Rejection | None:
    reason = registry.unavailable(backend)
    return Rejection(backend.name, f"cannot run here: {reason}", Cause.UNAVAILABLE) if reason else None


def _declined(op: Op, kernel: Kernel, arguments: Arguments) -> str | None:
    attrs, metas = arguments.attrs, arguments.metas
    taken = accepted_by(kernel, op, attrs)
    for name in attrs:
        if name not in taken and not _is_default(op, metas, attrs, name):
            return f"it has no attribute {name}, so it cannot honour {name}={attrs[name]!r}"
    if reason := transforms.impossible(op, kernel, arguments.forms):
        return reason
    try:
        return kernel.supports(*metas, **accepted(kernel.supports, attrs)) if kernel.supports else None
    except Exception as error:
        error.add_note(f"raised by `supports` of the kernel {kernel}")
        raise


def _is_default(op: Op, metas: Metas, attrs: Attrs, name: str) -> bool:
    """Compared in canonical form, where `axis=-1` is the last axis and `paddings=0` is three zeros."""
    try:
        default = op.canonical(metas, attrs | {name: op.defaults[name]})[name]
    except InvalidArgumentError:
        return False
    return default is attrs[name] or bool(np.array_equal(default, attrs[name]))
