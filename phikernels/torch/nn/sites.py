"""The sites of a sparse tensor, and how to find, merge and move the rows that belong to them.

Here a set of sites is a frozen `[1 + ndim, n]` index, and a grid is (batch size, *spatial shape).
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.fx.experimental.symbolic_shapes import guard_or_false

from phikernels.errors import InvalidArgumentError, OutOfRangeError
from phikernels.registry.discovery import find_op
from phikernels.torch import internals
from phikernels.torch.functions import function_for
from phikernels.torch.memory.indexes import FrozenIndex, derived, freeze, remember, snapshot, unwrap
from phikernels.torch.memory.kernel_calls import check_sites
from phikernels.torch.memory.operands import Sparse

Grid = tuple[int, ...]

_send = function_for(find_op("graph_send_recv"))


class Sites:
    """The sites that tensors share: frozen until somebody holds their `[n, 1 + ndim]` rows, and may edit them."""

    # Whether the frozen sites are known to have no repeats.
    _is_distinct = False
    # While torch compiles, the Sites of which this is a copy, since their contents cannot be compared then.
    _original: "Sites | None" = None

    def __init__(self, frozen: FrozenIndex | None = None, rows: torch.Tensor | None = None) -> None:
        self._frozen, self._rows = frozen, rows

    @classmethod
    def distinct(cls, frozen: FrozenIndex) -> "Sites":
        sites = cls(frozen)
        sites._is_distinct = True
        return sites

    @property
    def is_distinct(self) -> bool:
        return self._is_distinct and self._rows is None

    def rows(self) -> torch.Tensor:
        if self._rows is None:
            assert self._frozen is not None
            self._rows = remember(self._frozen, unwrap(self._frozen).T.clone(memory_format=torch.contiguous_format))
        return self._rows

    def frozen(self) -> FrozenIndex:
        frozen = self._frozen if self._rows is None else snapshot(self._rows.T)
        assert frozen is not None
        return frozen

    def copy(self, frozen: FrozenIndex, is_distinct: bool) -> "Sites":
        """Return the same sites, which `frozen` holds, with rows that are edited separately."""
        copy = Sites(frozen)
        copy._is_distinct = is_distinct
        if not has_data(unwrap(frozen)):
            copy._original = self._root()
        return copy

    def _root(self) -> "Sites":
        return self if self._original is None else self._original

    def equals(self, other: "Sites") -> bool:
        """Tell whether these are the same sites in the same order. Without data, False means only "not known"."""
        if self is other or (self._rows is not None and self._rows is other._rows):
            return True
        first, second = self.frozen(), other.frozen()
        if are_same(first, second):
            return True
        if has_data(unwrap(first)) or self._root() is not other._root():
            return False
        is_unchanged = (unwrap(first) == unwrap(second)).all()
        internals.assert_async(
            is_unchanged, "in a compiled function, assign new indices instead of editing them in place"
        )
        return True


def has_data(tensor: torch.Tensor) -> bool:
    """Tell whether Python may branch on a tensor's values, as it may under FlopCounterMode but not when compiled."""
    if torch.compiler.is_compiling() or internals.is_jit_tracing() or internals.are_transforms_active():
        return False
    return type(tensor) is torch.Tensor and not tensor.is_meta


def is_certain(condition: Any) -> bool:
    """Tell whether a comparison of sizes is known to hold. While torch records, a size may be a symbol or a tensor."""
    return not isinstance(condition, torch.Tensor) and guard_or_false(condition)


def are_same(first: FrozenIndex, second: FrozenIndex) -> bool:
    """Tell whether two indices are known to be equal."""
    left, right = unwrap(first), unwrap(second)
    return first is second or left is right or (has_data(left) and torch.equal(left, right.to(left.device)))


def cells_of(sites: torch.Tensor, grid: Sequence[int]) -> torch.Tensor:
    """Number each site's cell in the grid, in row-major order."""
    cells = sites[0].long()
    for axis in range(1, len(grid)):
        cells = cells * grid[axis] + sites[axis]
    return cells


def find_rows(cells: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
    """Find the first position of each of `wanted` in `cells`. One that is absent gets the length of `cells`."""
    ordered, order = torch.sort(torch.cat([cells, cells.new_full((1,), 2**63 - 1)]), stable=True)
    at = torch.searchsorted(ordered, wanted)
    return torch.where(ordered[at] == wanted, order[at], order[-1:])


def send_rows(
    features: torch.Tensor, sources: FrozenIndex, targets: FrozenIndex, size: int, pool_type: str = "SUM"
) -> torch.Tensor:
    """Reduce `features[sources]` into the `targets` of `size` rows. Unlike torch's, this is repeatable on a GPU."""
    out: torch.Tensor = _send(features, sources, targets, pool_type=pool_type, out_size=size)[0]
    return out


class Repeats(NamedTuple):
    """Rows, grouped by their site."""

    # Each site once, in the order of its first row.
    sites: FrozenIndex
    # The number of each row, and of its site.
    rows: FrozenIndex
    groups: FrozenIndex

    @staticmethod
    def of(sites: torch.Tensor, grid: Grid) -> "Repeats":
        cells, rows = cells_of(sites, grid), torch.arange(sites.shape[1], device=sites.device)
        firsts = find_rows(cells, cells)
        is_first = firsts == rows
        return Repeats(freeze(sites[:, is_first]), freeze(rows), freeze((is_first.cumsum(0) - 1)[firsts]))

    def merged(self, features: torch.Tensor, pool_type: str = "SUM") -> torch.Tensor:
        return send_rows(features, self.rows, self.groups, self.sites.shape[1], pool_type)

    def copied(self, features: torch.Tensor) -> torch.Tensor:
        """Give each row the features of its site."""
        return send_rows(features, self.groups, self.rows, self.rows.shape[0])

    def chosen(self, end: str) -> torch.Tensor:
        """Return each site's first row for "amin", or its last for "amax"."""
        rows = unwrap(self.rows)
        found: torch.Tensor = rows.new_zeros(self.sites.shape[1])
        return found.scatter_reduce(0, unwrap(self.groups), rows, end, include_self=False)


def repeats_in(sites: FrozenIndex, grid: Grid) -> Repeats | None:
    """Group the rows, unless the sites are known to be distinct. A site outside the grid is an error."""
    columns = unwrap(sites)
    if not has_data(columns):
        return Repeats.of(columns, grid)
    try:
        check_sites(Sparse(sites, columns.new_empty((columns.shape[1], 0)), (*grid, 0)))
    except OutOfRangeError:
        raise
    except InvalidArgumentError:
        repeats = derived(sites, (Repeats, grid), lambda each: Repeats.of(each, grid))
        if repeats.sites.shape == sites.shape:
            raise
        return repeats
    return None


def require_distinct(sites: FrozenIndex, grid: Grid) -> None:
    """Raise for a site that is repeated or outside the grid. Without data, that is left to the ops."""
    if has_data(unwrap(sites)) and (repeats := repeats_in(sites, grid)) is not None:
        firsts = repeats.chosen("amin")[unwrap(repeats.groups)]
        row = int((firsts != unwrap(repeats.rows)).nonzero()[0])
        raise InvalidArgumentError(
            f"indices: rows {int(firsts[row])} and {row} are duplicates of the site {unwrap(sites)[:, row].tolist()}; "
            "add up their features first with x = x.coalesce()"
        )


def moved_onto(features: torch.Tensor, sites: FrozenIndex, target: FrozenIndex, grid: Grid) -> torch.Tensor:
    """Give each site of `target` the sum of its rows of `features`, or zeros. Rows at other sites are dropped."""
    if are_same(sites, target):
        return features
    columns, count = unwrap(sites), target.shape[1]
    if has_data(columns):
        # A site outside the grid would be mistaken for another cell.
        repeats_in(sites, grid)
    targets = find_rows(cells_of(unwrap(target).to(columns.device), grid), cells_of(columns, grid))
    rows = torch.arange(columns.shape[1], device=columns.device)
    return send_rows(features, freeze(rows), freeze(targets), count + 1)[:count]
