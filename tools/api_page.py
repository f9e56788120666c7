"""Writes docs/api.md from the docstrings of the public names. It needs torch.

Run `python tools/api_page.py` after changing one of them.
"""

import enum
import importlib
import inspect
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from phikernels.core.drafts import drafted

PAGE = Path(__file__).parents[1] / "docs" / "api.md"
MODULES = ["phikernels", *(f"phikernels.{name}" for name in ("torch", "torch.nn", "compat", "testing", "datasets"))]
OPENING = """<!-- tools/api_page.py writes this page from the docstrings. -->

# API reference

Only the names on this page are public. The ops are on the page [Operators](operators.md)."""


def render() -> str:
    contents = "\n".join(f"- [`{name}`](#{name.replace('.', '')})" for name in MODULES)
    return "\n\n".join([OPENING, contents, *(part for name in MODULES for part in _module(name))]) + "\n"


def _module(name: str) -> Iterator[str]:
    module = importlib.import_module(name)
    yield f"## {name}"
    yield _text(module).partition("\n\n")[0]
    values = {each: getattr(module, each) for each in sorted(module.__all__)}
    described = {each: value for each, value in values.items() if _has_own_text(value)}
    if others := [f"`{each}`" for each in values if each not in described]:
        yield f"Constants and type aliases: {', '.join(others)}."
    # Layers that differ only in their number of dimensions share an entry.
    for _, group in itertools.groupby(described, lambda each: re.sub(r"\dd$", "", each)):
        names = list(group)
        yield f"### {', '.join(names)}"
        yield from _entry(names[-1], described[names[-1]])


def _has_own_text(value: Any) -> bool:
    return inspect.isclass(value) or inspect.isroutine(value) or inspect.ismodule(value)


def _entry(name: str, value: Any) -> Iterator[str]:
    if not inspect.ismodule(value) and (signature := _signature(value)):
        yield f"```text\n{name}{signature}\n```"
    yield _text(value)
    if inspect.isclass(value) and issubclass(value, BaseException):
        yield f"Derives from {' and '.join(f'`{each.__name__}`' for each in value.__bases__)}."
    elif inspect.isclass(value) and issubclass(value, enum.Enum):
        yield f"Members: {', '.join(f'`{each}`' for each in value.__members__)}."
    elif inspect.isclass(value) and (members := list(_members(value))):
        yield "\n".join(members)


def _members(kind: type) -> Iterator[str]:
    for name, member in vars(kind).items():
        is_code = inspect.isroutine(member) or isinstance(member, property)
        if is_code and not name.startswith("_") and (name != "forward" or member.__doc__):
            signature = "" if isinstance(member, property) else _signature(getattr(kind, name))
            text = " ".join((getattr(kind, name).__doc__ or "").split())
            yield f"- `{name}{signature}`{text and ': '}{text}"


def _signature(value: Any) -> str:
    """Return the parameters without their annotations, or nothing for a class that users do not construct."""
    if inspect.isclass(value) and (issubclass(value, BaseException | enum.Enum | str) or inspect.isabstract(value)):
        return ""
    parameters = [each.replace(annotation=each.empty) for each in inspect.signature(value).parameters.values()]
    parameters = [each for each in parameters if each.name != "self"]
    is_opaque = inspect.isclass(value) and all(
        each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in parameters
    )
    return "" if is_opaque else str(inspect.Signature(parameters))


def _text(value: Any) -> str:
    """Return a docstring, with each line that describes a parameter as an item of a list."""
    if not (text := inspect.getdoc(value)):
        raise ValueError(f"the public name {value.__name__} has no docstring")
    return re.sub(r"^    ", "  ", re.sub(r"^([a-z_0-9]+): ", r"- `\1`: ", text, flags=re.MULTILINE), flags=re.MULTILINE)


if __name__ == "__main__":
    with drafted(PAGE) as draft:
        draft.write_text(render(), encoding="utf-8")
