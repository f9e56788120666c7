"""Presents the ops as attributes, with one level for each namespace."""

from collections.abc import Callable
from typing import Any

from phikernels.core.caches import cache
from phikernels.errors import UnknownOpError
from phikernels.registry import discovery
from phikernels.registry.schema import BUILT_IN_PREFIX, Op
from phikernels.registry.tables import registry


class _NoSuchOp(UnknownOpError, AttributeError):
    """Also an AttributeError, so that `hasattr` can ask."""


@cache(64)
def _is_namespace(name: str, revision: int) -> bool:
    """A deeper name such as `aten.add` is not one, or it would change its meaning once `aten.add.Tensor` is defined."""
    is_used = "." not in name and any(each.startswith(f"{name}.") for each in (BUILT_IN_PREFIX, *registry.ops))
    return is_used or name in registry.definers


class Namespace:
    """The ops whose names start with `prefix`, each as `present(op)`."""

    def __init__(self, prefix: str, present: Callable[[Op], Any]) -> None:
        self._prefix, self._present = prefix, present

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name in ("_prefix", "_present"):
            raise AttributeError(name)
        full_name = self._prefix + name
        if full_name not in registry.ops and not _is_namespace(full_name, registry.revision):
            discovery.plugins()
        if full_name not in registry.ops and _is_namespace(full_name, registry.revision):
            return Namespace(f"{full_name}.", self._present)
        try:
            return self._present(discovery.find_op(full_name))
        except UnknownOpError as error:
            raise _NoSuchOp(str(error)) from None

    def __dir__(self) -> list[str]:
        discovery.plugins()
        inside = (name.removeprefix(self._prefix) for name in list(registry.ops) if name.startswith(self._prefix))
        # What a program has named so far is not all that an on-demand namespace has.
        return sorted({name.partition(".")[0] for name in inside if not registry.definer_of(self._prefix + name)})

    def __repr__(self) -> str:
        return f"<the ops {self._prefix}*>"
