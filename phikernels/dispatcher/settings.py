"""Options, which belong to the thread or task that set them."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, fields
from typing import Any

from phikernels.core import attributes
from phikernels.core.caches import cache
from phikernels.core.limits import MAX_THREADS
from phikernels.dispatcher import tuning
from phikernels.errors import BackendUnavailableError, InvalidArgumentError, suggest
from phikernels.registry import discovery
from phikernels.registry.tables import registry

FALLBACKS = ("warn", "allow", "error")
YES, NO = ("1", "true", "yes", "on"), ("0", "false", "no", "off")


@dataclass(frozen=True, slots=True, eq=False)
class Settings:
    backends: tuple[str, ...] | None
    fallback: str
    threads: int | None
    verify: bool
    # (op pattern, backend, variant), the first to be tried first.
    prefer: tuple[tuple[str, str, str | None], ...] = ()
    tuned: tuning.Tuning | None = None
    tf32: bool = False
    deterministic: bool = False
    # See `Context.team`. A framework's bridge sets it, together with `threads`.
    team: Callable[[Callable[[], None]], None] | None = None


# Equal settings are one object, which hashes by identity in the key of a call's plan.
settings_of = cache(256)(Settings)
# None stands for the environment's defaults.
chosen: ContextVar[Settings | None] = ContextVar("phikernels_options", default=None)


@cache(256)
def changed(settings: Settings, **changes: Any) -> Settings:
    """Return the settings with some fields replaced."""
    return settings_of(*(changes.get(field.name, getattr(settings, field.name)) for field in fields(Settings)))


def current() -> Settings:
    return chosen.get() or _from_environment()


@functools.cache
def _from_environment() -> Settings:
    def read(variable: str) -> tuple[str, str]:
        return variable, os.environ.get(variable, "").strip()

    backends, fallback = read("PHIKERNELS_BACKENDS"), read("PHIKERNELS_FALLBACK")
    threads, verify, tuned = read("PHIKERNELS_THREADS"), read("PHIKERNELS_VERIFY"), read("PHIKERNELS_TUNED")
    return settings_of(
        _backends(*backends) if backends[1] else None,
        attributes.choice(*fallback, FALLBACKS) if fallback[1] else "warn",
        _threads(threads[0], int(threads[1]) if threads[1].isdecimal() else threads[1]) if threads[1] else None,
        attributes.choice(*verify, YES + NO) in YES if verify[1] else False,
        (),
        tuning.load(*tuned) if tuned[1] else None,
        False,
        False,
    )


def _threads(name: str, value: Any) -> int:
    return attributes.integer(name, value, 1, MAX_THREADS)


def _backends(name: str, value: Any) -> tuple[str, ...]:
    if isinstance(value, str):
        value = value.replace(",", " ").split()
    names = tuple(value) if isinstance(value, Iterable) else ()
    if not names or not all(isinstance(backend, str) for backend in names):
        raise InvalidArgumentError(f"{name} must name at least one backend, got {value!r}")
    for backend in names:
        try:
            # One that is installed but broken is reported by the call, which may have others to try.
            with contextlib.suppress(BackendUnavailableError):
                discovery.find_backend(backend)
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"{name}: {error}") from None
    return names


def _preferences(given: Any) -> tuple[tuple[str, str, str | None], ...]:
    if not isinstance(given, Mapping) or not all(isinstance(text, str) for pair in given.items() for text in pair):
        raise InvalidArgumentError(f"prefer must map ops or globs to 'backend' or 'backend/variant', got {given!r}")
    names = [pattern for pattern in given if not any(mark in pattern for mark in "*?[")]
    discovery.plugins()
    for name in names:
        # An op in a namespace may belong to a plugin that is not installed here.
        if "." not in name and name not in registry.ops:
            raise InvalidArgumentError(f"prefer: unknown op {name!r}; {suggest(name, registry.ops)}")
    # An op's own name goes before any glob that also matches it.
    ordered = sorted(given, key=lambda pattern: pattern not in names)
    return tuple((pattern, *_backend_and_variant(given[pattern])) for pattern in ordered)


def _backend_and_variant(label: str) -> tuple[str, str | None]:
    backend, _, variant = (label, "", "") if label in registry.backends or "/" not in label else label.rpartition("/")
    _backends("prefer", [backend])
    known = {each.variant for each in registry.active_kernels() if each.key.backend == backend and each.variant}
    if variant and variant not in known and backend in registry.backends:
        hint = suggest(variant, known) if known else "it has none"
        raise InvalidArgumentError(f"prefer: the backend {backend} has no variant {variant!r}; {hint}")
    return backend, variant or None


@contextlib.contextmanager
def using(settings: Settings) -> Iterator[None]:
    token = chosen.set(settings)
    try:
        yield
    finally:
        chosen.reset(token)


@contextlib.contextmanager
def options(
    *,
    backends: Iterable[str] | None = None,
    fallback: str | None = None,
    threads: int | None = None,
    verify: bool | None = None,
    prefer: Mapping[str, str] | None = None,
    tuned: str | os.PathLike[str] | None = None,
    tf32: bool | None = None,
    deterministic: bool | None = None,
) -> Iterator[None]:
    """Change how calls are served within a `with` block. An option that is left out keeps its value.

    backends: try only these, in this order, and then `composite`. Inputs are copied to their place and results back,
        which does not count as a fallback.
    fallback: "warn" (the default), "allow" or "error", for a call on a device that only the host can serve.
    threads: how many a kernel may use; by default, every processor that the process may run on.
    verify: also run `reference`, and raise VerificationError if the results differ. A call for which `reference` has
        no kernel is then an error.
    prefer: for each op name or glob, the "backend" or "backend/variant" to try first.
    tuned: a file from `phikernels tune`, whose choices are tried first, after those of `prefer`.
    tf32: allow a GPU kernel to round the factors of float32 products to TF32.
    deterministic: pass over every kernel that was registered with `deterministic=False`.
    """
    outer = current()
    inner = settings_of(
        outer.backends if backends is None else _backends("backends", backends),
        outer.fallback if fallback is None else attributes.choice("fallback", fallback, FALLBACKS),
        outer.threads if threads is None else _threads("threads", threads),
        outer.verify if verify is None else attributes.flag("verify", verify),
        outer.prefer if prefer is None else _preferences(prefer) + outer.prefer,
        outer.tuned if tuned is None else tuning.load("tuned", tuned),
        outer.tf32 if tf32 is None else attributes.flag("tf32", tf32),
        outer.deterministic if deterministic is None else attributes.flag("deterministic", deterministic),
    )
    with using(inner):
        yield
