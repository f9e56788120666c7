"""Reads a case file, and refuses one that is misspelled or that no kernel could pass."""

import difflib
import itertools
import json
import zipfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from phikernels.core import attributes, lists
from phikernels.core.geometry import Geometry
from phikernels.core.metas import Meta, fits
from phikernels.dispatcher.arguments import bind
from phikernels.dispatcher.tuning import without_repeats
from phikernels.errors import InvalidArgumentError, suggest
from phikernels.registry.discovery import find_op
from phikernels.tensors.base import Tensor
from phikernels.tensors.construction import ragged, sparse_coo, sparse_csr
from phikernels.tensors.conversion import tensor
from phikernels.tensors.rulebooks import Rulebook
from phikernels.testing.casefiles import names
from phikernels.testing.casefiles.names import NOTES, VERSION, Arrays, Entry
from phikernels.testing.cases import Case

# The keys of `meta` that say something about each array that they name, by the version that brought them.
TABLES = {"dtypes": 1, "layouts": 1, "lists": 2, "rulebooks": 2}
MAX_LIST_LENGTH = 2**16
SPARSE_FORMS: list[tuple[Sequence[str], Callable[..., Tensor]]] = [
    (names.COO_PARTS, sparse_coo),
    (names.CSR_PARTS, sparse_csr),
]


def unusable(path: Path, cause: object) -> InvalidArgumentError:
    return InvalidArgumentError(f"{path} is not a usable case file: {cause}")


def load_case(path: Path) -> Case:
    try:
        with zipfile.ZipFile(path), np.load(path, allow_pickle=False) as archive:
            arrays = {name: np.asarray(archive[name]) for name in archive.files}
        return case_from(arrays)
    # Damage surfaces in zipfile, zlib, tokenize, json or NumPy, each with errors of its own.
    except Exception as error:
        raise unusable(path, error) from error


def case_from(archive: Arrays) -> Case:
    arrays = dict(archive)
    case = _Reader(_meta(arrays), arrays).case()
    _check(case)
    return case


def case_paths(path: Path) -> list[Path]:
    """List a folder's case files, or the one file. Hidden files, such as those that macOS adds, are left out."""
    try:
        if not path.exists():
            raise InvalidArgumentError(f"{path} does not exist")
        if not path.is_dir():
            return [path]
        return sorted(each for each in path.iterdir() if each.suffix.lower() == ".npz" and each.name[0] != ".")
    except OSError as error:
        raise InvalidArgumentError(f"{path} cannot be read: {error.strerror}") from None


def _meta(arrays: Arrays) -> dict[str, Any]:
    stored = arrays.pop("meta", None)
    if stored is None or stored.size != 1 or stored.dtype.kind not in "SU":
        raise InvalidArgumentError("it has no text named meta")
    meta = json.loads(stored.item(), object_pairs_hook=without_repeats)
    if not isinstance(meta, dict):
        raise InvalidArgumentError("its meta is not a JSON object")
    version = meta.setdefault("version", 1)
    if version not in range(1, VERSION + 1):
        raise InvalidArgumentError(f"it has format version {version!r}, and this phikernels reads up to {VERSION}")
    tables = [name for name, since in TABLES.items() if since <= version]
    _refuse_misspellings(meta, ["op", "attrs", "version", "differentiable", *tables])
    if "op" not in meta:
        raise InvalidArgumentError("its meta names no op")
    for name in ("attrs", *tables):
        if not isinstance(meta.setdefault(name, {}), dict):
            raise InvalidArgumentError(f"{name} in its meta must be an object, got {meta[name]!r}")
    meta["differentiable"] = attributes.flag("differentiable in its meta", meta.get("differentiable") or False)
    # Another program may have used that key for a text, such as our version.
    notes = meta[NOTES] if isinstance(meta.get(NOTES), dict) else {}
    meta["generated"] = attributes.flag("generated in its meta", notes.get("generated") or False)
    meta["calls"] = None if notes.get("calls") is None else attributes.integer("calls in its meta", notes["calls"], 1)
    return meta | {name: {} for name in TABLES if name not in tables}


def _refuse_misspellings(meta: Mapping[str, Any], known: list[str]) -> None:
    """Another program may add keys of its own, such as `note` or `torch_version`, but none that looks like ours."""
    for key in (key for key in meta if key not in known and not key.endswith("_version")):
        spelling = key.strip().lower()
        alike = [name for name in known if name[:4] == spelling[:4]]
        if near := difflib.get_close_matches(spelling, known, 1, cutoff=0.75) or alike:
            raise InvalidArgumentError(f"its meta has the unknown key {key!r}; did you mean {near[0]}?")


class _Reader:
    """Takes each array, and each entry of `meta` about one, as it is understood, so that nothing goes unread."""

    def __init__(self, meta: dict[str, Any], arrays: Arrays) -> None:
        self.meta, self.arrays, self.stored = meta, arrays, list(arrays)
        self.frozen: list[Tensor] = []

    def case(self) -> Case:
        op, meta = find_op(self.meta["op"]), self.meta
        attrs = {**op.implied, **{name: _tuples(value) for name, value in meta["attrs"].items()}}
        for name in (name for name in op.defaults if f"attr_{name}" in self.arrays):
            value = self._values(f"attr_{name}").data if f"attr_{name}" in meta["dtypes"] else None
            value = self.arrays.pop(f"attr_{name}") if value is None else value
            attrs[name] = value.item() if value.dtype.kind == "c" and not value.ndim else value
        given = self._take_all(names.input_entries(op))
        inputs, attrs = bind(op, [given.get(name) for name in op.inputs], attrs)
        outputs = self._take_all(names.result_entries(op))
        upstream = self._take_all(names.upstream_entries(op)) if self.arrays else {}
        gradients = self._take_all(names.gradient_entries(op, inputs)) if upstream else {}
        case = Case(op, inputs, attrs, upstream, meta["differentiable"], outputs, gradients)
        case = replace(case, generated=meta["generated"], calls=meta["calls"])
        if self.arrays:
            raise InvalidArgumentError(f"{op.name} has no use for its array {next(iter(self.arrays))}")
        for table in TABLES:
            for name in meta[table]:
                hint = "" if name in self.stored or not self.stored else f"; {suggest(name, self.stored)}"
                raise InvalidArgumentError(f"{table} in its meta names {name!r}, which is no such array{hint}")
        return case

    def _take_all(self, entries: Mapping[str, Entry]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for name, entry in entries.items():
            if entry.whole in self.meta["lists"]:
                length = self.meta["lists"].pop(entry.whole)
                length = attributes.integer(f"the length of {entry.whole}", length, 0, MAX_LIST_LENGTH)
                found[name] = [self._take(entry.member(at)) for at in range(length)]
            elif (value := self._take(entry)) is not None:
                found[name] = value
        return found

    def _take(self, entry: Entry) -> Tensor | None:
        for kind, build in SPARSE_FORMS:
            *structure, values, shape = parts = entry.parts(kind)
            if all(part in self.arrays for part in parts):
                arguments = *map(self._structure, structure), self._values(values), self.arrays.pop(shape).tolist()
                return build(*arguments)
        if entry.whole not in self.arrays:
            return None
        value = self._values(entry.whole)
        if geometry := self.meta["rulebooks"].pop(entry.whole, None):
            sites, out_sites = map(self._structure, entry.parts(names.RULEBOOK_PARTS))
            fields = {name: _tuples(each) for name, each in geometry.items()}
            return Rulebook(sites, Geometry(**fields), out_sites, value.numpy)
        levels = [*itertools.takewhile(self.arrays.__contains__, entry.levels())]
        return ragged(value, offsets=[*map(self._structure, reversed(levels))]) if levels else value

    def _values(self, name: str) -> Tensor:
        if name not in self.arrays:
            raise InvalidArgumentError(f"it lacks the array {name}")
        dtype, layout = self.meta["dtypes"].pop(name, None), self.meta["layouts"].pop(name, None)
        return tensor(self.arrays.pop(name), dtype=dtype, layout=layout)

    def _structure(self, name: str) -> Tensor:
        """Equal sites become one frozen tensor, as they were in the program that made the call."""
        new = self._values(name)
        for old in self.frozen:
            if old.dtype == new.dtype and np.array_equal(old.data, new.data):
                return old
        self.frozen.append(new.freeze())
        return self.frozen[-1]


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def _check(case: Case) -> None:
    """Raise if the op refuses the call, or if a stored result or gradient has a form that the op rules out."""
    op, call = case.op, case.call
    call.validate()
    inputs = dict(zip(op.inputs, call.analysis.metas, strict=True))
    results = inputs | dict(zip(op.outputs, call.analysis.outputs, strict=True))
    for name, value in case.outputs.items():
        _require_form(f"the expected {name}", value, results[name], exactly=True)
    for name, value in case.upstream.items():
        known = lists.mapped(lambda each: each.meta, case.outputs.get(name))
        _require_form(f"the gradient of {name}", value, known or results[name], exactly=False)
    for name, value in case.gradients.items():
        _require_form(f"the expected {name}", value, inputs[name.removesuffix("_grad")], exactly=False)


def _require_form(what: str, value: Any, inferred: Any, *, exactly: bool) -> None:
    """Without `exactly`, `value` is a gradient, which has the shape of the stored values."""
    if isinstance(value, list) and isinstance(inferred, list) and len(value) == len(inferred):
        for at, pair in enumerate(zip(value, inferred, strict=True)):
            _require_form(f"{what}[{at}]", *pair, exactly=exactly)
    elif isinstance(value, Tensor) and isinstance(inferred, Meta):
        wanted = inferred if exactly else Meta(inferred.values.shape, value.dtype, value.layout)
        if not fits(value.meta, wanted):
            raise InvalidArgumentError(f"{what} is {value.meta}, but the op infers {wanted}")
    elif value is not None:
        found, wanted_text = (_described(each) for each in (value, inferred))
        raise InvalidArgumentError(f"{what} is {found}, but the op infers {wanted_text}")


def _described(value: Any) -> str:
    return f"a list of {len(value)}" if isinstance(value, list) else str(getattr(value, "meta", value))
