"""Writes a case file."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from phikernels.core.layouts import LABELLED, Layout
from phikernels.errors import InvalidArgumentError
from phikernels.tensors.base import Tensor
from phikernels.tensors.comparison import is_complex
from phikernels.tensors.rulebooks import Rulebook
from phikernels.testing.casefiles import names
from phikernels.testing.casefiles.names import Arrays, Entry
from phikernels.testing.cases import Case
from phikernels.testing.writing import whole_file


class _Writer:
    def __init__(self) -> None:
        self.arrays: Arrays = {}
        self.meta: dict[str, Any] = {"version": names.VERSION, "layouts": {}}

    def put_all(self, entries: Mapping[str, Entry], values: Mapping[str, Any]) -> None:
        for name, entry in entries.items():
            value = values.get(name)
            if isinstance(value, list):
                self.meta.setdefault("lists", {})[entry.whole] = len(value)
                for at, member in enumerate(value):
                    self._put(entry.member(at), member)
            else:
                self._put(entry, value)

    def _put(self, entry: Entry, value: Tensor | None) -> None:
        if value is None:
            return
        values, shape = value.values.numpy(), np.array(value.shape, np.int64)
        structure = [part.numpy() for part in value._structure]
        if value.layout is Layout.SPARSE_COO:
            self.arrays.update(zip(entry.parts(names.COO_PARTS), [*structure, values, shape], strict=True))
        elif value.layout is Layout.SPARSE_CSR:
            self.arrays.update(zip(entry.parts(names.CSR_PARTS), [*structure, values, shape], strict=True))
        else:
            self.arrays[entry.whole] = values
            self.arrays.update(zip(entry.levels(), reversed(structure), strict=False))
        if value.layout in LABELLED:
            self.meta["layouts"][entry.whole] = str(value.layout)

    def put_origin(self, entry: Entry, rulebook: Rulebook) -> None:
        """Store what sets a Rulebook apart from its table, since kernels take another path for a plain table."""
        self.meta.setdefault("rulebooks", {})[entry.whole] = rulebook.geometry._asdict()
        sites = rulebook.sites.numpy(), rulebook.out_sites.numpy()
        self.arrays.update(zip(entry.parts(names.RULEBOOK_PARTS), sites, strict=True))

    def put_attributes(self, case: Case) -> None:
        converters, self.meta["attrs"] = case.op.annotations.converters, {}
        # A reader would take such an attribute to have its implied value, and not its default.
        defaults = {name: case.op.defaults[name] for name in case.op.implied}
        for name, given in (defaults | case.attrs).items():
            value = converters[name](name, given) if name in converters else given
            if _has_complex(value):
                value = np.asarray(value)
            if isinstance(value, np.ndarray):
                if value.dtype.hasobject:
                    raise InvalidArgumentError(f"a case file cannot hold the attribute value {value!r}")
                self.arrays[f"attr_{name}"] = value
            else:
                self.meta["attrs"][name] = value

    def widen(self) -> None:
        """NumPy cannot store the dtypes of `ml_dtypes`, and single precision holds each of their values exactly."""
        narrow = {
            name: array.dtype for name, array in self.arrays.items() if array.dtype.type.__module__ == "ml_dtypes"
        }
        for name, dtype in narrow.items():
            self.arrays[name] = self.arrays[name].astype(np.complex64 if is_complex(dtype) else np.float32)
        self.meta["dtypes"] = {name: dtype.name for name, dtype in narrow.items()}


def archive_of(case: Case, source: str = "phikernels check") -> Arrays:
    """Return the arrays of a case file. They may share memory with the case."""
    op, writer, inputs = case.op, _Writer(), case.call.named
    writer.put_all(names.input_entries(op), inputs)
    for name, entry in names.input_entries(op).items():
        if isinstance(inputs[name], Rulebook):
            writer.put_origin(entry, inputs[name])
    writer.put_all(names.result_entries(op), case.outputs)
    if case.upstream:
        writer.put_all(names.upstream_entries(op), case.upstream)
        writer.put_all(names.gradient_entries(op, case.inputs), case.gradients)
    writer.put_attributes(case)
    writer.widen()
    meta = writer.meta | {"op": op.name, "source": source, "differentiable": case.differentiable}
    meta[names.NOTES] = {"generated": case.generated, "calls": case.calls}
    return {"meta": np.array(json.dumps(meta, default=_plain)), **writer.arrays}


def archive_or_error(case: Case) -> Arrays | str:
    """Return the arrays of a case file, or the reason why the case does not fit in one."""
    try:
        return archive_of(case)
    except (TypeError, ValueError) as error:
        return str(error)


def _has_complex(value: Any) -> bool:
    return (
        any(map(_has_complex, value)) if isinstance(value, list | tuple) else isinstance(value, complex | np.complex64)
    )


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.generic)):
        return np.dtype(value).name
    raise InvalidArgumentError(f"a case file cannot hold the attribute value {value!r}")


def write_archive(arrays: Arrays, path: Path, *, compress: bool = True) -> None:
    with whole_file(path) as file:
        (np.savez_compressed if compress else np.savez)(file, **arrays)  # type: ignore[arg-type]


def save_case(case: Case, path: Path) -> None:
    write_archive(archive_of(case), path)


def set_calls(path: Path, calls: int) -> None:
    """Write a recorded file again, with the number of calls that it stands for."""
    with np.load(path, allow_pickle=False) as archive:
        arrays = dict(archive)
    meta = json.loads(arrays["meta"].item())
    meta[names.NOTES]["calls"] = calls
    write_archive(arrays | {"meta": np.array(json.dumps(meta))}, path, compress=False)
