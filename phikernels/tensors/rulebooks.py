"""The rulebook: which input row meets which output row under each tap."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from phikernels.core.devices import CPU, Place
from phikernels.core.geometry import Geometry
from phikernels.core.layouts import Layout
from phikernels.errors import InvalidArgumentError
from phikernels.registry.places import kind_of
from phikernels.tensors.base import Tensor, as_dense, assemble, in_form, same_content, sealed
from phikernels.tensors.conversion import tensor
from phikernels.tensors.forms import form_of

T = TypeVar("T")

# With the numbers of taps, input rows and output rows: the key under which a frozen table is known to be valid.
CHECKED = object()


class Rulebook(Tensor):
    """PHI's int32 `[3, n]` table of (tap, input row, output row), ordered by tap and then input row.

    `sites` and `out_sites` are frozen, and `table` builds the array only if somebody asks for it.
    A backend keeps its own faster form in `sites.cached(...)`, and makes one of these light objects for each call.
    """

    __slots__ = ("_table", "geometry", "out_sites", "sites")

    def __init__(self, sites: Tensor, geometry: Geometry, out_sites: Tensor, table: Callable[[], Any]) -> None:
        self.sites, self.geometry, self.out_sites, self._table = sites, geometry, out_sites, table
        self._form = form_of((3, None), np.dtype(np.int32), Layout.DENSE, sites._form.place, True)
        self._data, self._structure, self._cache = None, (), {}

    @property
    def data(self) -> Any:
        if self._data is None:
            frozen = tensor(self._table(), dtype=np.int32, place=self.place).freeze()
            self._cache, self._data = frozen._cache, frozen._data
        return super().data

    @property
    def shape(self) -> tuple[int, ...]:  # type: ignore[override]
        return tuple(self.data.shape)

    def as_table(self) -> Tensor:
        """Return the table as an ordinary frozen Tensor, which `table_conv` takes without checking it again."""
        table = sealed(assemble(self.data, self.place))
        extents = self.geometry.volume, self.sites.shape[1], self.out_sites.shape[1]
        table.cached((CHECKED, extents), lambda: None, evictable=True)
        return table

    def check_outputs(self, **arguments: Tensor) -> None:
        """Raise unless each named argument lines up with the output sites: row for row, and site for site if sparse."""
        rows = self.out_sites._data.shape[1]
        for name, value in arguments.items():
            if (found := value.data.shape[0]) != rows:
                raise InvalidArgumentError(f"{name} must have one row for each of the {rows} output sites, got {found}")
            if value._form.meta.layout is Layout.SPARSE_COO and not same_content(value.indices, self.out_sites):
                raise InvalidArgumentError(f"{name} is not on the output sites of this geometry, in their order")

    def on_outputs(self, values: Any) -> Tensor:
        """Build the sparse tensor that has one row of `values` at each output site."""
        sites = self.out_sites
        place = sites._form.place
        if kind_of(place).device_of(values) != (0 if place is CPU else place.device):
            stored = as_dense(values, "values")
            values, place = stored.data, stored.place
        if values.shape[:1] != sites._data.shape[1:]:
            found = as_dense(values, "values").meta
            raise InvalidArgumentError(f"values must have a row for each of {sites.shape[1]} sites, got {found}")
        if sites._cache is None or sites._form.place != place:
            sites = sites.freeze().to(place)
        return assemble(values, place, Layout.SPARSE_COO, (sites,), self.geometry.out_grid)

    @staticmethod
    def for_gradient(
        given: Tensor | None,
        find: Callable[[], tuple[T, "Rulebook"]],
        from_table: Callable[[Any], T],
        **outputs: Tensor,
    ) -> T:
        """Return a backend's own form of the rulebook that a gradient kernel was given.

        A plain table goes to `from_table`. Otherwise `find` builds or fetches the rulebook by sites and geometry, and
        returns the backend's form of it and a Rulebook. The dispatcher has matched a given Rulebook to the call
        already; if none was given, `outputs` are checked against the one that was found.
        """
        if given is not None and not isinstance(given, Rulebook):
            return from_table(given.data)
        own, rulebook = find()
        if given is None:
            rulebook.check_outputs(**outputs)
        return own

    def _moved(self, target: Place) -> "Rulebook":
        return Rulebook(self.sites.to(target), self.geometry, self.out_sites.to(target), self._table)

    def __getstate__(self) -> dict[str, Any]:
        origin = {"sites": self.sites, "geometry": self.geometry._asdict(), "out_sites": self.out_sites}
        return super().__getstate__() | origin

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        table = in_form(self._data, self._form)
        table._cache = self._cache
        Rulebook.__init__(self, state["sites"], Geometry(**state["geometry"]), state["out_sites"], lambda: table.data)
