"""Reads and writes cases as `.npz` files. docs/conformance.md defines the format, which old files must keep fitting."""

import itertools
import json
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from phikernels.core.dtypes import BFLOAT16
from phikernels.core.layouts import LABELLED, Layout
from phikernels.dispatcher.analysis import analyse
from phikernels.dispatcher.arguments import bind
from phikernels.errors import InvalidArgumentError
from phikernels.gradients import gradient_op
from phikernels.registry.discovery import find_op
from phikernels.registry.schema import Op
from phikernels.tensors.base import Tensor
from phikernels.tensors.construction import ragged, sparse_coo
from phikernels.tensors.conversion import tensor
from phikernels.testing.cases import Case

VERSION = 1
SPARSE_PARTS = ("indices", "values", "shape")

Arrays = dict[str, NDArray[Any]]


def _entries(prefix: str, names: Sequence[str]) -> Iterator[tuple[str, str, str]]:
    """Each tensor's name, its array's name, and how the names of its parts start.

    The first tensor's parts go by their own names alone (`in_indices`), unless a tensor is named like one.
    """
    may_be_short = {*SPARSE_PARTS, "offsets"}.isdisjoint(names)
    for position, name in enumerate(names):
        yield name, f"{prefix}_{name}", f"{prefix}_" if may_be_short and not position else f"{prefix}_{name}."


def _gradient_entries(op: Op, inputs: Sequence[Tensor | None]) -> Iterator[tuple[str, str]]:
    """Each gradient's name and its array's, which follows the array that holds the input's values."""
    for (name, whole, stem), value in zip(_entries("grad", op.inputs), inputs, strict=True):
        yield f"{name}_grad", f"{stem}values" if value and value.layout is Layout.SPARSE_COO else whole


def _level_names(stem: str) -> Iterator[str]:
    """From the last level outward."""
    return itertools.chain([f"{stem}offsets"], (f"{stem}offsets.{outward}" for outward in itertools.count(1)))


def save_case(case: Case, path: Path) -> None:
    arrays: Arrays = {}
    layouts: dict[str, str] = {}

    def put(value: Tensor | None, whole: str, stem: str = "") -> None:
        if value is None:
            return
        if value.layout is Layout.SPARSE_COO:
            parts = value.indices.numpy(), value.values.numpy(), np.array(value.shape, np.int64)
            arrays.update(zip((stem + part for part in SPARSE_PARTS), parts, strict=True))
            return
        arrays[whole] = value.values.numpy()
        if value.layout is Layout.RAGGED:
            arrays.update(zip(_level_names(stem), (level.numpy() for level in reversed(value.levels)), strict=False))
        elif value.layout in LABELLED:
            layouts[whole] = str(value.layout)

    for (_, whole, stem), value in zip(_entries("in", case.op.inputs), case.inputs, strict=True):
        put(value, whole, stem)
    for name, whole, stem in _entries("out", case.op.outputs):
        put(case.outputs.get(name), whole, stem)
    if case.out_grad is not None:
        put(case.out_grad, "in_out_grad")
    for name, whole in _gradient_entries(case.op, case.inputs):
        put(case.gradients.get(name), whole)
    attrs = {name: value for name, value in case.attrs.items() if not isinstance(value, np.ndarray)}
    arrays |= {f"attr_{name}": value for name, value in case.attrs.items() if name not in attrs}

    # NumPy cannot store bfloat16, and float32 holds each of its values exactly.
    narrowed = {name: str(BFLOAT16) for name, array in arrays.items() if array.dtype == BFLOAT16}
    arrays |= {name: arrays[name].astype(np.float32) for name in narrowed}
    meta = {"version": VERSION, "op": case.op.name, "attrs": attrs, "source": "phikernels check"}
    meta |= {"dtypes": narrowed, "layouts": layouts, "differentiable": case.differentiable}
    text = json.dumps(meta, default=_plain)
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savez_compressed(path, allow_pickle=False, meta=np.array(text), **arrays)


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.generic)):
        return np.dtype(value).name
    raise InvalidArgumentError(f"a case file cannot hold the attribute value {value!r}")


def load_case(path: Path) -> Case:
    try:
        with zipfile.ZipFile(path), np.load(path, allow_pickle=False) as archive:
            arrays = {name: np.asarray(archive[name]) for name in archive.files}
        return _parse(_meta(arrays), arrays)
    # Damage surfaces in zipfile, zlib, tokenize, json or NumPy, each with errors of its own.
    except Exception as error:
        raise InvalidArgumentError(f"{path} is not a usable case file: {error}") from error


def _meta(arrays: Arrays) -> dict[str, Any]:
    stored = arrays.pop("meta", None)
    if stored is None or stored.size != 1 or stored.dtype.kind not in "SU":
        raise InvalidArgumentError("it has no text named meta")
    meta = json.loads(stored.item())
    if not isinstance(meta, dict) or "op" not in meta:
        raise InvalidArgumentError("its meta names no op")
    if (version := meta.get("version", 1)) not in range(1, VERSION + 1):
        raise InvalidArgumentError(f"it has format version {version!r}, and this phikernels reads up to {VERSION}")
    for name in ("attrs", "dtypes", "layouts"):
        if not isinstance(meta.setdefault(name, {}), dict):
            raise InvalidArgumentError(f"{name} in its meta must be an object, got {meta[name]!r}")
    return meta


def _parse(meta: Mapping[str, Any], arrays: Arrays) -> Case:
    """Each array is taken out of `arrays` as it is understood, so that a misnamed one cannot go unchecked."""
    op = find_op(meta["op"])

    def values(name: str) -> Tensor:
        return tensor(arrays.pop(name), dtype=meta["dtypes"].get(name), layout=meta["layouts"].get(name))

    def take(whole: str, stem: str | None = None) -> Tensor | None:
        if stem and all(stem + part in arrays for part in SPARSE_PARTS):
            return sparse_coo(
                arrays.pop(f"{stem}indices"), values(f"{stem}values"), arrays.pop(f"{stem}shape").tolist()
            )
        if whole not in arrays:
            return None
        levels = [*itertools.takewhile(arrays.__contains__, _level_names(stem))] if stem else []
        return ragged(values(whole), offsets=[*map(arrays.pop, reversed(levels))]) if levels else values(whole)

    attrs = {name: _tuples(value) for name, value in meta["attrs"].items()}
    attrs |= {name: arrays.pop(f"attr_{name}") for name in op.defaults if f"attr_{name}" in arrays}
    inputs, attrs = bind(op, [take(whole, stem) for _, whole, stem in _entries("in", op.inputs)], attrs)
    analyse(op, inputs, attrs)
    outputs = {name: value for name, whole, stem in _entries("out", op.outputs) if (value := take(whole, stem))}
    out_grad, gradients = take("in_out_grad") if op.grad else None, {}
    if out_grad is not None:
        entries = [(name, whole) for name, whole in _gradient_entries(op, inputs) if name in gradient_op(op).outputs]
        gradients = {name: value for name, whole in entries if (value := take(whole))}
    if arrays:
        raise InvalidArgumentError(f"{op.name} has no use for its array {next(iter(arrays))}")
    return Case(op, inputs, attrs, out_grad, meta.get("differentiable") is True, outputs, gradients)


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def case_paths(path: Path) -> list[Path]:
    """A folder's case files, or the one file."""
    if not path.exists():
        raise InvalidArgumentError(f"{path} does not exist")
    return sorted(file for file in path.iterdir() if file.suffix.lower() == ".npz") if path.is_dir() else [path]
