"""Helpers for an op's arguments and outputs, each of which is one value, a list of values, or None."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any


def members(value: Any) -> list[Any]:
    """Return the values that are present."""
    return [member for member in (value if isinstance(value, list) else [value]) if member is not None]


def mapped(change: Callable[[Any], Any], value: Any) -> Any:
    """Apply `change` to each value that is present, and keep the arrangement."""
    if isinstance(value, list):
        return [None if member is None else change(member) for member in value]
    return None if value is None else change(value)


def labelled(names: Iterable[str], values: Iterable[Any]) -> Iterator[tuple[str, str, Any]]:
    """Yield `(name, label, member)` for each value that is present. A list's members have labels such as `xs[0]`."""
    for name, value in zip(names, values, strict=True):
        if isinstance(value, list):
            yield from ((name, f"{name}[{at}]", member) for at, member in enumerate(value) if member is not None)
        elif value is not None:
            yield name, name, value
