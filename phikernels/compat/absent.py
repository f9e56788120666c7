"""Errors for the parts of a peer that are not here. Each says that phikernels stands in for the peer, and why."""

import dis
import importlib.util
import sys
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

UNKNOWN = "it is not part of the interface that is provided"


def _message(name: str, reason: str) -> str:
    return f"phikernels stands in for {name.partition('.')[0]} here, and does not provide {name}: {reason}"


def missing_names(module: str, reasons: Mapping[str, str] | None = None) -> Callable[[str], NoReturn]:
    """Make the `__getattr__` of a peer's module. `reasons` has the names that are left out on purpose."""

    def refuse(name: str) -> NoReturn:
        message = _message(f"{module}.{name}", (reasons or {}).get(name, UNKNOWN))
        caller = sys._getframe(1)
        # `from module import name` would replace the message of an AttributeError with its own.
        if dis.opname[caller.f_code.co_code[caller.f_lasti]] == "IMPORT_FROM":
            raise ImportError(message)
        raise AttributeError(message)

    return refuse


def refusing(name: str, reason: str) -> Callable[..., NoReturn]:
    """Make a function that can be imported under the peer's full `name`, and that raises if it is called."""

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(_message(name, reason))

    return refuse


class _MissingModules:
    """The last import finder, which is asked only for a module that no other has found."""

    def __init__(self, package: str, reasons: Mapping[str, str]) -> None:
        self.package, self.reasons = package, reasons

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        # A program that only asks whether the module exists expects None.
        is_question = sys._getframe(2).f_code is importlib.util.find_spec.__code__
        if name.startswith(f"{self.package}.") and not is_question:
            raise ModuleNotFoundError(_message(name, self.reasons.get(name, UNKNOWN)))


def explain_missing_modules(package: str, reasons: Mapping[str, str] | None = None) -> None:
    """Explain each failed import of a submodule of `package`. `reasons` has those left out on purpose, by full name."""
    sys.meta_path.append(_MissingModules(package, reasons or {}))
