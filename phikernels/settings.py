"""Options, which belong to the thread or task that set them."""

import contextlib
import functools
import os
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from phikernels import attributes, discovery
from phikernels.errors import BackendUnavailableError, InvalidArgumentError
from phikernels.limits import MAX_THREADS

FALLBACKS = ("warn", "allow", "error")
YES, NO = ("1", "true", "yes", "on"), ("0", "false", "no", "off")


@dataclass(frozen=True, slots=True, eq=False)
class Settings:
    backends: tuple[str, ...] | None
    fallback: str
    threads: int | None
    verify: bool


# Equal settings are one object, which hashes by identity in the key of a call's plan.
settings_of = functools.lru_cache(maxsize=256)(Settings)
# None stands for the environment's defaults.
chosen: ContextVar[Settings | None] = ContextVar("phikernels_options", default=None)


def current() -> Settings:
    return chosen.get() or _from_environment()


@functools.cache
def _from_environment() -> Settings:
    def read(option: str) -> tuple[str, str]:
        variable = f"PHIKERNELS_{option}"
        return variable, os.environ.get(variable, "").strip()

    backends, fallback, threads, verify = map(read, ("BACKENDS", "FALLBACK", "THREADS", "VERIFY"))
    return settings_of(
        _backends(*backends) if backends[1] else None,
        attributes.choice(*fallback, FALLBACKS) if fallback[1] else "warn",
        _threads(threads[0], int(threads[1]) if threads[1].isdecimal() else threads[1]) if threads[1] else None,
        attributes.choice(*verify, YES + NO) in YES if verify[1] else False,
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
) -> Iterator[None]:
    """Change how calls are served within a `with` block. An option that is left out keeps its value.

    backends: try only these, in this order, copying inputs to their place and results back.
    fallback: "warn", "allow" or "error", for a call on a device that only the host can serve.
    threads: how many a kernel may use; by default, every processor that the process may run on.
    verify: also run `reference`, and raise VerificationError if the results differ.
    """
    outer = current()
    inner = settings_of(
        outer.backends if backends is None else _backends("backends", backends),
        outer.fallback if fallback is None else attributes.choice("fallback", fallback, FALLBACKS),
        outer.threads if threads is None else _threads("threads", threads),
        outer.verify if verify is None else attributes.flag("verify", verify),
    )
    with using(inner):
        yield
