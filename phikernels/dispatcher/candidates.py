"""Lists the kernels that could serve a key, in the order in which they are tried."""

import fnmatch
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

from phikernels.core.devices import CPU, Place
from phikernels.core.dtypes import DType
from phikernels.core.layouts import OTHER_SPARSE, Layout, serving
from phikernels.dispatcher.explanations import Cause, Rejection
from phikernels.dispatcher.settings import Settings
from phikernels.errors import BackendUnavailableError, InvalidArgumentError
from phikernels.registry import discovery
from phikernels.registry.entries import COMPOSITE, REFERENCE, Backend, Kernel, KernelKey
from phikernels.registry.places import as_place
from phikernels.registry.schema import Op
from phikernels.registry.tables import registry


class Key(NamedTuple):
    """What a call asks for."""

    op: Op
    place: Place
    layout: Layout
    dtype: DType


class Favourite(NamedTuple):
    """A backend or variant that goes to the front of the order, and why."""

    backend: str
    variant: str | None
    reason: str
    # Whether `variant` None means the unnamed kernel, and not all of the backend's.
    is_exact: bool = False

    def names(self, kernel: Kernel) -> bool:
        takes_any = self.variant is None and not self.is_exact
        return kernel.key.backend == self.backend and (takes_any or kernel.variant == self.variant)


class Candidate(NamedTuple):
    kernel: Kernel
    backend: Backend
    place: Place
    is_fallback: bool
    favourite: Favourite | None = None


Order: TypeAlias = list[Candidate | Rejection]


def preferred(op: Op, settings: Settings) -> tuple[Favourite, ...]:
    return tuple(
        Favourite(backend, variant, f"the option prefer has {pattern!r}")
        for pattern, backend, variant in settings.prefer
        if fnmatch.fnmatchcase(op.name, pattern)
    )


def order_for(key: Key, chosen: tuple[str, ...] | None, favourites: tuple[Favourite, ...]) -> Order:
    """Return every backend's kernels for a key, best first, and for a backend with none, the reason."""
    return _favourites_first(list(_candidates(key, chosen, favourites)), favourites)


def _candidates(
    key: Key, chosen: tuple[str, ...] | None, favourites: Sequence[Favourite]
) -> Iterator[Candidate | Rejection]:
    ranked = [backend for backend in registry.backends.values() if backend is not COMPOSITE]
    ranked.sort(key=lambda b: (not _is_at(b, key.place), -b.priority, b.name))
    usual = list(chosen or [backend.name for backend in ranked if _is_at(backend, key.place) or _is_at(backend, CPU)])
    # A favourite on another place is tried too, unless the option `backends` rules it out.
    extra = [] if chosen else [each.backend for each in favourites if each.backend in registry.backends]
    # All are loaded before any is read, since a plugin may add to one backend while loading another, or fail there.
    for name in (*usual, *extra, COMPOSITE.name):
        discovery.load_kernels(name)
    usual = _with_composite(key, usual, is_chosen=bool(chosen))
    for name in usual:
        yield from _of_backend(key, name, is_chosen=bool(chosen))
    for backend in ranked:
        if backend.name not in usual:
            found = _of_backend(key, backend.name, is_chosen=True) if backend.name in extra else ()
            wanted = [e for e in found if isinstance(e, Rejection) or any(f.names(e.kernel) for f in favourites)]
            reason = "is not among the chosen backends" if chosen else f"runs on {backend.place}, not on {key.place}"
            yield from wanted or [Rejection(backend.name, reason, Cause.NOT_TRIED)]


def _with_composite(key: Key, names: list[str], is_chosen: bool) -> list[str]:
    """Add `composite` if it has a kernel: after the chosen backends, or after the place's own but for `reference`."""
    if COMPOSITE.name in names or registry.backends[COMPOSITE.name] is not COMPOSITE:
        return names
    if not any(each.op == key.op.name and each.backend == COMPOSITE.name for each in registry.kernel_stacks):
        return names
    own = [name for name in names if name != REFERENCE and name in registry.backends]
    before = names if is_chosen else [name for name in own if _is_at(registry.backends[name], key.place)]
    return [*before, COMPOSITE.name, *(name for name in names if name not in before)]


def _of_backend(key: Key, name: str, is_chosen: bool) -> Order:
    try:
        backend = discovery.find_backend(name)
        home = key.place if backend is COMPOSITE or _is_at(backend, key.place) else as_place(backend.place)
    except (BackendUnavailableError, InvalidArgumentError) as error:
        return [Rejection(name, str(error), Cause.UNAVAILABLE)]
    layouts = (*serving(key.layout), *([OTHER_SPARSE[key.layout]] if key.layout in OTHER_SPARSE else []))
    kernels = [each for layout in layouts for each in registry.in_line(KernelKey(key.op.name, name, layout, key.dtype))]
    if kernels:
        return [Candidate(kernel, backend, home, home != key.place and not is_chosen) for kernel in kernels]
    # Whoever asks for a backend by name needs to know first that it cannot run at all.
    cannot_run = unusable(backend) if is_chosen else None
    return [cannot_run or Rejection(name, _on_offer(key, name), Cause.NO_KERNEL)]


def _favourites_first(order: Order, favourites: Sequence[Favourite]) -> Order:
    front: Order = []
    for favourite in favourites:
        named = [each for each in order if isinstance(each, Candidate) and favourite.names(each.kernel)]
        # Running on a place that the user asked for is not a fallback.
        front += [each._replace(is_fallback=False, favourite=favourite) for each in named]
        order = [each for each in order if each not in named]
    return front + order


def unusable(backend: Backend) -> Rejection | None:
    reason = registry.unavailable(backend)
    return Rejection(backend.name, f"cannot run here: {reason}", Cause.UNAVAILABLE) if reason else None


def _is_at(backend: Backend, place: Place) -> bool:
    name = backend.place.lower().partition(":")[0]
    kind = registry.place_kinds.get(name)
    return (kind.name if kind else name) == place.kind


def _on_offer(wanted: Key, backend: str) -> str:
    keys = [key for key in registry.kernel_stacks if key.op == wanted.op.name and key.backend == backend]
    if dtypes := dict.fromkeys(str(key.dtype) for key in keys if key.layout in serving(wanted.layout)):
        return f"takes {', '.join(dtypes)}"
    if layouts := dict.fromkeys("any dense layout" if key.layout is Layout.ANY else str(key.layout) for key in keys):
        return f"takes {', '.join(layouts)}, not {wanted.layout}"
    return f"has no {wanted.op.name} kernel"
