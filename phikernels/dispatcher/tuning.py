"""The file of choices that `phikernels tune` writes, and the matching of calls to those choices."""

import functools
import json
import math
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from phikernels.core import lists
from phikernels.dispatcher.analysis import Analysis
from phikernels.errors import InvalidArgumentError

VERSION = 1
# A choice holds for calls whose sizes are within this factor of those that it was timed on.
SIZE_FACTOR = 4
# A larger integer attribute, such as a number of rows, changes with the data and so counts as a size.
LARGEST_SETTING = 32
MAX_FILE_BYTES = 64 * 2**20
FIELDS = {"op": str, "place": str, "inputs": dict, "attrs": dict, "sizes": dict, "backend": str}
INPUT = re.compile(r"[a-z]\w*\[\*(, (\d+|None))*\] [a-z_]+", re.ASCII)


class Profile(NamedTuple):
    """What a choice knows of a call. All of it must be equal for a match, except the sizes, which must be near."""

    op: str
    place: str
    # The dtype, layout and widths of each tensor, such as "float32[*, 64] sparse_coo".
    inputs: dict[str, str]
    attrs: dict[str, Any]
    sizes: dict[str, int]

    @classmethod
    def of(cls, analysis: Analysis) -> "Profile":
        op, inputs, sizes = analysis.op, {}, {}
        for name, label, meta in lists.labelled(op.inputs, analysis.metas):
            if name not in op.rulebooks:
                shape = meta.values.shape
                # Every axis of an index counts something.
                widths = () if name in analysis.ranges else shape[1:]
                inputs[label] = f"{meta.dtype}[{', '.join(['*', *map(str, widths)])}] {meta.layout}"
                sizes[label] = math.prod(extent or 0 for extent in shape[: len(shape) - len(widths)])
        attrs = {name: _described(name, value, sizes) for name, value in analysis.attrs.items()}
        return cls(op.name, analysis.place.kind, inputs, attrs, sizes)

    @property
    def kind(self) -> str:
        """Everything that must be equal."""
        place = self.place.strip().lower()
        return json.dumps([self.op, place, self.inputs, self.attrs, sorted(self.sizes)], sort_keys=True)

    def factor_from(self, other: "Profile") -> float:
        """Return the largest ratio between the sizes of two profiles of one kind."""
        pairs = ((max(size, 1), max(other.sizes[name], 1)) for name, size in self.sizes.items())
        return max((max(pair) / min(pair) for pair in pairs), default=1.0)


def _described(label: str, value: Any, sizes: dict[str, int]) -> Any:
    """Return an attribute as JSON holds it. An integer that counts as a size is moved to `sizes`."""
    if isinstance(value, list | tuple):
        return [_described(f"{label}[{at}]", item, sizes) for at, item in enumerate(value)]
    if type(value) is int and value > LARGEST_SETTING:
        sizes[label] = value
        return "*"
    is_finite = isinstance(value, float) and math.isfinite(value)
    return value if value is None or is_finite or type(value) in (bool, int, str) else str(value)


class Choice(NamedTuple):
    profile: Profile
    backend: str
    variant: str | None = None


class Tuning:
    """The choices of one file."""

    def __init__(self, path: str, choices: Iterable[Choice]) -> None:
        self.path = path
        self._by_kind: dict[str, list[Choice]] = {}
        for choice in choices:
            self._by_kind.setdefault(choice.profile.kind, []).append(choice)
        self.ops = {each[0].profile.op for each in self._by_kind.values()}

    def choice_for(self, analysis: Analysis) -> Choice | None:
        """Return the matching choice whose sizes are nearest to the call's."""
        if analysis.op.name not in self.ops:
            return None
        profile = Profile.of(analysis)
        near = [
            each for each in self._by_kind.get(profile.kind, ()) if profile.factor_from(each.profile) <= SIZE_FACTOR
        ]
        return min(near, key=lambda each: profile.factor_from(each.profile), default=None)


def as_text(choices: Iterable[Choice]) -> str:
    rows = [each.profile._asdict() | {"backend": each.backend, "variant": each.variant} for each in choices]
    # One choice on each line, so that a change to the file reads well in a diff.
    lines = ",\n".join(f"  {json.dumps(row)}" for row in rows)
    return f'{{"version": {VERSION}, "choices": [\n{lines}\n]}}\n'


def load(name: str, path: Any) -> Tuning:
    """Read a tuned file. `name` is the option or variable that named it, for errors."""
    if not isinstance(path, str | os.PathLike):
        raise InvalidArgumentError(f"{name} must be the path of a file from `phikernels tune`, got {path!r}")
    try:
        with Path(path).expanduser().open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES:
            raise ValueError(f"it is larger than {MAX_FILE_BYTES:,} bytes")
        return _parsed(os.fspath(path), content)
    except (OSError, ValueError, RuntimeError) as error:
        cause = f"it is not valid JSON ({error})" if isinstance(error, json.JSONDecodeError) else error
        raise InvalidArgumentError(f"{name}: cannot use {os.fspath(path)!r} as a tuned file: {cause}") from None


# The same content gives the same object, so that plans are reused from one `with` block to the next.
@functools.lru_cache(maxsize=4)
def _parsed(path: str, content: bytes) -> Tuning:
    document = json.loads(content, object_pairs_hook=without_repeats)
    if not isinstance(document, dict) or type(document.get("version")) is not int:
        raise ValueError('it has no integer "version"')
    if document["version"] != VERSION:
        raise ValueError(f"it has version {document['version']}, and this phikernels reads version {VERSION}")
    if not isinstance(document.get("choices"), list):
        raise ValueError('it has no list of "choices"')
    return Tuning(path, [_choice(f"choices[{at}]", row) for at, row in enumerate(document["choices"])])


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build a JSON object, and refuse a key with two values, of which `json` would silently keep the last."""
    found = dict(pairs)
    for key, value in pairs:
        if value is not found[key] and value != found[key]:
            raise ValueError(f"it has the key {json.dumps(key)} twice")
    return found


def _choice(label: str, row: Any) -> Choice:
    for field, kind in FIELDS.items():
        if not isinstance(row, dict) or not isinstance(row.get(field), kind):
            raise ValueError(f'{label} needs "{field}", as {"a string" if kind is str else "an object"}')
    if not isinstance(row.get("variant", 0), str | None):
        raise ValueError(f'{label} needs "variant", as a string or null')
    for text in row["inputs"].values():
        if not isinstance(text, str) or not INPUT.fullmatch(text):
            raise ValueError(f'the "inputs" of {label} must look like "float32[*, 64] dense", got {text!a}')
    if not all(type(size) is int and 0 <= size < 2**63 for size in row["sizes"].values()):
        raise ValueError(f'the "sizes" of {label} must be counts')
    if unsized := row["inputs"].keys() - row["sizes"].keys():
        raise ValueError(f"{label} has no size for {min(unsized)}")
    return Choice(Profile(*(row[field] for field in Profile._fields)), row["backend"], row["variant"])
