"""The file of choices that `phikernels tune` writes, and the matching of calls to those choices."""

import functools
import json
import math
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from phikernels.core import lists
from phikernels.dispatcher.analysis import Analysis
from phikernels.errors import InvalidArgumentError
from phikernels.registry.schema import UNNEEDED

VERSION = 2
# A choice holds for calls whose sizes are within this factor of those that it was timed on.
SIZE_FACTOR = 4
# A larger integer attribute, such as a number of rows, changes with the data and so counts as a size.
LARGEST_SETTING = 32
# Kernels take other paths for a last axis that is a multiple of this.
ROUND_WIDTH = 16
MAX_FILE_BYTES = 64 * 2**20
FIELDS = {"op": str, "place": str, "inputs": dict, "attrs": dict, "sizes": dict, "backend": str}
INPUT = re.compile(r"[a-z]\w*\[(\*(, (\d+|None|\*))*)\] [a-z_]+", re.ASCII)

# Says, from a tensor's label and shape, whether an axis after the first is a size.
IsSize = Callable[[str, tuple[int, ...], int], bool]


def _is_size(label: str, shape: tuple[int, ...], axis: int) -> bool:
    """Any axis may be a size, except a last one that is small or round, and so is likely a model's fixed width."""
    return axis < len(shape) - 1 or (shape[axis] > LARGEST_SETTING and shape[axis] % ROUND_WIDTH != 0)


class Profile(NamedTuple):
    """What a choice knows of a call. All of it must be equal for a match, except the sizes, which must be near."""

    op: str
    place: str
    # The dtype, layout and fixed extents of each tensor, such as "float32[*, *, 64] dense".
    inputs: dict[str, str]
    attrs: dict[str, Any]
    # The number for each `*`, under a name such as `x` for the first axis and `x.1` for the next.
    sizes: dict[str, int]

    @classmethod
    def of(cls, analysis: Analysis, is_size: IsSize = _is_size) -> "Profile":
        op, inputs, sizes = analysis.op, {}, {}
        for name, label, meta in lists.labelled(op.inputs, analysis.metas):
            if name not in op.rulebooks:
                shape = meta.values.shape
                # Every axis of an index counts something.
                first, *others = (
                    [math.prod(each or 0 for each in shape)] if name in analysis.ranges or not shape else shape
                )
                sizes[label], texts = first or 0, ["*"]
                for axis, extent in enumerate(others, 1):
                    is_starred = extent is not None and is_size(label, shape, axis)
                    texts.append("*" if is_starred else str(extent))
                    sizes |= {f"{label}.{axis}": extent} if is_starred else {}
                inputs[label] = f"{meta.dtype}[{', '.join(texts)}] {meta.layout}"
        attrs = {name: _described(name, value, sizes) for name, value in analysis.attrs.items()}
        return cls(op.name, analysis.place.kind, inputs, attrs, sizes)

    @property
    def kind(self) -> str:
        """Everything that must be equal."""
        place = self.place.strip().lower()
        return json.dumps([self.op, place, self.inputs, self.attrs, sorted(self.sizes)], sort_keys=True)

    def is_like(self, other: "Profile") -> bool:
        """Say whether two profiles are of one kind. Most differ in their inputs, which is quick to see."""
        return self.inputs == other.inputs and self.kind == other.kind

    def without(self, inputs: set[str]) -> "Profile":
        sizes = {name: size for name, size in self.sizes.items() if name.partition(".")[0] not in inputs}
        return self._replace(inputs={name: x for name, x in self.inputs.items() if name not in inputs}, sizes=sizes)

    def factor_from(self, other: "Profile") -> float:
        """Return the largest ratio between the sizes of two profiles of one kind. A tensor's ratios multiply."""
        factors: dict[str, float] = {}
        for name, size in self.sizes.items():
            pair, owner = (max(size, 1), max(other.sizes[name], 1)), name.partition(".")[0]
            factors[owner] = factors.get(owner, 1.0) * max(pair) / min(pair)
        return max(factors.values(), default=1.0)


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


class _View(NamedTuple):
    """How some choices look at a call: the names of their sizes and of their attributes."""

    sizes: frozenset[str]
    attrs: frozenset[str]

    def profile(self, analysis: Analysis) -> Profile:
        attrs = {name: x for name, x in analysis.attrs.items() if name in self.attrs or not _is_unsaid(analysis, name)}
        known = replace(analysis, attrs=attrs)
        return Profile.of(known, lambda label, shape, axis: f"{label}.{axis}" in self.sizes)


def _is_unsaid(analysis: Analysis, name: str) -> bool:
    """Say whether a choice that was made before the op had this attribute holds for the call's value of it.

    It holds for the default, and for any value of an attribute whose default differs from how the op behaved before.
    """
    op, attrs = analysis.op, analysis.attrs
    try:
        default = op.canonical(analysis.metas, attrs | {name: op.defaults[name]})[name]
    except InvalidArgumentError:
        return False
    return name in op.implied or _described(name, default, {}) == _described(name, attrs[name], {})


class Tuning:
    """The choices of one file."""

    def __init__(self, path: str, choices: Iterable[Choice]) -> None:
        self.path, self.choices = path, list(choices)
        self._by_op: dict[str, dict[_View, list[Choice]]] = {}
        for choice in self.choices:
            view = _View(frozenset(choice.profile.sizes), frozenset(choice.profile.attrs))
            self._by_op.setdefault(choice.profile.op, {}).setdefault(view, []).append(choice)
        self.ops = set(self._by_op)

    def matching(self, analysis: Analysis) -> list[Choice]:
        """List the choices that hold for a call: first those that fix the most extents, and then the nearest."""
        op, found = analysis.op, []
        # A backward pass may leave out an input that no kernel reads, though the call that was tuned had it.
        unread = op.shape_only_inputs(analysis.attrs | {UNNEEDED: analysis.unneeded})
        absent = {name for name in unread if analysis.metas[op.inputs.index(name)] is None}
        for view, choices in self._by_op.get(op.name, {}).items():
            profile = view.profile(analysis)
            tuned = ((each.profile.without(absent) if absent else each.profile, each) for each in choices)
            found += [(profile.factor_from(old), each) for old, each in tuned if profile.is_like(old)]
        ranked = sorted(found, key=lambda pair: (len(pair[1].profile.sizes), pair[0]))
        return [choice for factor, choice in ranked if factor <= SIZE_FACTOR]

    def choice_for(self, analysis: Analysis) -> Choice | None:
        return next(iter(self.matching(analysis)), None) if analysis.op.name in self.ops else None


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
    if document["version"] not in range(1, VERSION + 1):
        raise ValueError(f"it has version {document['version']}, and this phikernels reads up to {VERSION}")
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
    starred = set()
    for name, text in row["inputs"].items():
        if not isinstance(text, str) or not (found := INPUT.fullmatch(text)):
            raise ValueError(f'the "inputs" of {label} must look like "float32[*, 64] dense", got {text!a}')
        starred |= {f"{name}.{axis}" if axis else name for axis, each in enumerate(found[1].split(", ")) if each == "*"}
    if not all(type(size) is int and 0 <= size < 2**63 for size in row["sizes"].values()):
        raise ValueError(f'the "sizes" of {label} must be counts')
    if unsized := starred - row["sizes"].keys():
        raise ValueError(f"{label} has no size for {min(unsized)}")
    return Choice(Profile(*(row[field] for field in Profile._fields)), row["backend"], row["variant"])
