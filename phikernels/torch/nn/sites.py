"""The sites of a sparse tensor, and how to merge and move the rows that belong to them.

Here a set of sites is a frozen `[1 + ndim, n]` index, and a grid is (batch size, *spatial shape).
"""

from typing import Any, NamedTuple

import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.symbolic_shapes import guard_or_false

from phikernels.torch import internals
from phikernels.torch.memory.indexes import FrozenIndex, freeze, lasting_copy, per_index, snapshot, unwrap
from phikernels.torch.memory.per_trace import kept
from phikernels.torch.modes import is_traced
from phikernels.torch.nn.checks import find_repeats, find_rows, first_rows
from phikernels.torch.reductions import gather_coo, scatter

Grid = tuple[int, ...]


class Repeats(NamedTuple):
    """Rows, grouped by their site."""

    # Each site once, in the order of its first row, and the numbers of those rows.
    sites: FrozenIndex
    firsts: FrozenIndex
    # For each row, the position of its site in `sites`.
    groups: FrozenIndex

    @staticmethod
    def of(sites: torch.Tensor, first_rows: torch.Tensor) -> "Repeats":
        is_first = first_rows == torch.arange(sites.shape[1], device=sites.device)
        firsts = is_first.nonzero()[:, 0]
        return Repeats(freeze(sites[:, firsts]), freeze(firsts), freeze((is_first.long().cumsum(0) - 1)[first_rows]))

    def merged(self, features: torch.Tensor, reduce: str = "sum") -> torch.Tensor:
        """Reduce the rows of each site to one. Unlike torch's scatter, this is repeatable on a GPU."""
        return scatter(features, self.groups, dim=0, dim_size=self.sites.shape[1], reduce=reduce)

    def copied(self, features: torch.Tensor) -> torch.Tensor:
        """Give each row the features of its site."""
        return gather_coo(features, self.groups)

    def lasts(self) -> torch.Tensor:
        """Return the number of each site's last row."""
        groups, firsts = unwrap(self.groups), unwrap(self.firsts)
        found: torch.Tensor = firsts.scatter_reduce(0, groups, torch.ones_like(groups).cumsum(0) - 1, "amax")
        return found


class Placed(NamedTuple):
    """Sites that are known to lie in a grid, and their groups unless they are known to be distinct."""

    sites: FrozenIndex
    grid: Grid
    repeats: Repeats | None = None


class Sites:
    """The sites that tensors share: frozen until somebody holds their `[n, 1 + ndim]` rows, and may edit them."""

    # What the layer that made the frozen sites knew of them, which spares the next one a check or a sort.
    _placed: Placed | None = None

    def __init__(self, frozen: FrozenIndex | None, rows: torch.Tensor | None = None, placed: Placed | None = None):
        self._frozen, self._rows, self._placed = frozen, rows, placed

    def __getstate__(self) -> dict[str, Any]:
        return {"_frozen": self._frozen, "_rows": self._rows}

    def rows(self) -> torch.Tensor:
        if self._rows is None:
            assert self._frozen is not None
            self._rows = lasting_copy(self._frozen, transposed=True)
            self._in_trace(self._rows, self._frozen)
        return self._rows

    @staticmethod
    def _in_trace(rows: torch.Tensor, known: FrozenIndex | None = None) -> FrozenIndex | None:
        """In a graph, rows that have not been written lead to one frozen index, and so to one set of rulebooks."""
        return kept(rows, "sites", lambda: known or freeze(columns_of(rows))) if is_traced([rows]) else None

    def frozen(self) -> FrozenIndex:
        rows = self._rows
        frozen = self._frozen if rows is None else self._in_trace(rows) or snapshot(columns_of(rows))
        assert frozen is not None
        return frozen

    def placed(self, sites: FrozenIndex, grid: Grid, may_repeat: bool) -> Placed:
        """Check `sites`, which `frozen` returned, unless that has been done."""
        known = self._placed
        is_known = known is not None and known.sites is sites and is_same_grid(known.grid, grid)
        if known is not None and is_known and (may_repeat or known.repeats is None):
            return known
        return place(sites, grid, may_repeat)

    def equals(self, other: "Sites") -> bool:
        """Tell whether these are known to be the same sites in the same order."""
        if self is other or (self._rows is not None and self._rows is other._rows):
            return True
        return are_same(self.frozen(), other.frozen())


def is_same_grid(first: Grid, second: Grid) -> bool:
    """With `==`, torch.compile would merge two symbolic sizes, and Inductor may then use the one that is no input."""
    if not torch.compiler.is_dynamo_compiling():
        return first == second
    return len(first) == len(second) and all(a <= b <= a for a, b in zip(first, second, strict=True))


def columns_of(rows: torch.Tensor) -> torch.Tensor:
    """Transpose rows of sites, into a type in which arithmetic on them cannot wrap round."""
    return rows.T if rows.dtype == torch.int32 else rows.T.long()


def place(sites: FrozenIndex, grid: Grid, may_repeat: bool) -> Placed:
    """Raise for a site that is outside the grid, or that is repeated and may not be."""
    columns = unwrap(sites)
    if not is_traced([columns]):
        return Placed(sites, grid, None if find_repeats(sites, grid, may_repeat) is None else _repeats(sites, grid))
    placed: Placed = _place_in_graph(sites, grid, may_repeat)
    return placed


@per_index
def _place_in_graph(columns: torch.Tensor, grid: Grid, may_repeat: bool) -> Placed:
    firsts = first_rows(columns, None, grid, may_repeat)
    if columns.is_meta or (has_data(firsts) and is_all(firsts == torch.arange(len(firsts), device=firsts.device))):
        return Placed(FrozenIndex(columns, None), grid)
    # These are the same sites, but a graph cannot use them without running the check.
    return Placed(freeze(columns[:, firsts]), grid, Repeats.of(columns, firsts) if may_repeat else None)


@per_index
def _repeats(sites: torch.Tensor, grid: Grid) -> Repeats:
    return Repeats.of(sites, find_rows(sites, sites, grid))


def has_data(tensor: torch.Tensor) -> bool:
    """Tell whether Python may branch on a tensor's values, as it may under torch.func but not while torch records."""
    if torch.compiler.is_compiling() or internals.is_jit_tracing() or get_proxy_mode() is not None:
        return False
    inner = torch.func.debug_unwrap(tensor)
    return type(inner) is torch.Tensor and not inner.is_meta


def is_all(mask: torch.Tensor) -> bool:
    """Tell whether a mask that has data is true everywhere, and under `vmap` for every sample."""
    return bool(torch.func.debug_unwrap(mask).all())


def is_certain(condition: Any) -> bool:
    """Tell whether a comparison of sizes is known to hold. While torch records, a size may be a symbol or a tensor."""
    return not isinstance(condition, torch.Tensor) and guard_or_false(condition)


def are_same(first: FrozenIndex, second: FrozenIndex) -> bool:
    """Tell whether two indices are known to be equal."""
    if first is second:
        return True
    left, right = unwrap(first), unwrap(second)
    if left is right or not (has_data(left) and has_data(right)):
        return left is right
    return left.shape == right.shape and is_all(left == right.to(left.device))


def moved_onto(features: torch.Tensor, placed: Placed, target: FrozenIndex) -> torch.Tensor:
    """Give each site of `target` the sum of its rows of `features`, or zeros. Rows at other sites are dropped."""
    columns, count = unwrap(placed.sites), target.shape[1]
    targets = find_rows(unwrap(target).to(columns.device), columns, placed.grid)
    return scatter(features, targets, dim=0, dim_size=count + 1)[:count]
