"""Errors and warnings. Each error is also the built-in one that a caller would think to catch."""

import difflib
from collections.abc import Iterable


class PhiError(Exception):
    """The base of every error that phikernels raises."""


class InvalidArgumentError(PhiError, ValueError):
    """An argument has the wrong type, shape or value."""


class OutOfRangeError(InvalidArgumentError, IndexError):
    """An index or coordinate points outside its array or grid."""


class UnknownOpError(PhiError, LookupError):
    """No op has that name."""


class KernelNotFoundError(PhiError, NotImplementedError):
    """The op exists, but no kernel takes this call."""


class DuplicateKernelError(PhiError, ValueError):
    """Another function already holds that kernel key."""


class BackendUnavailableError(PhiError, RuntimeError):
    """A backend or place that was asked for cannot run here."""


class NoSuchDeviceError(InvalidArgumentError, BackendUnavailableError):
    """A place's device number does not exist: the argument is wrong, or this machine lacks the device."""


class VerificationError(PhiError, AssertionError):
    """A kernel's result contradicts its op or the reference backend."""


class FallbackWarning(UserWarning):
    """A call on a device ran on the host."""


class PluginWarning(UserWarning):
    """A plugin failed to load, or a backend was passed over because it cannot run here."""


def suggest(name: object, known: Iterable[str]) -> str:
    """The end of a message about an unknown `name`: its near misses, or else everything on offer."""
    names = sorted(known)
    near = difflib.get_close_matches(str(name).lower(), names)
    return f"did you mean {' or '.join(near)}?" if near else f"the choices are {', '.join(names)}"


def open_with(subject: str, error: Exception) -> None:
    """Make an error's message start with the op that it is about, keeping its type and traceback."""
    if not str(error).startswith(f"{subject}:"):
        error.args = (f"{subject}: {error}",)


def cause_of(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"
