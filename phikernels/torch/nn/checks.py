"""The checks that read sites, as torch operators, so that a compiled or transformed call raises the eager call's error.

A compiler drops an operator whose result is unused, so each one returns something that its caller computes with.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from phikernels.errors import InvalidArgumentError, OutOfRangeError
from phikernels.torch import internals
from phikernels.torch.memory.indexes import FrozenIndex, freeze, per_index, snapshot, unwrap
from phikernels.torch.memory.kernel_calls import check_sites
from phikernels.torch.memory.operands import Sparse
from phikernels.torch.plain import indexing
from phikernels.torch.plain.forms import is_exporting_onnx, operator_forms
from phikernels.torch.plain.windows import inside


def find_rows(sites: torch.Tensor, wanted: torch.Tensor, grid: Sequence[int]) -> torch.Tensor:
    """Find the first row of each of the `wanted` sites among `sites`. One that is absent gets the number of `sites`."""
    cells, wanted = _cells(sites, grid), _cells(wanted, grid)
    if internals.is_exporting() or is_exporting_onnx():
        # ONNX has no search.
        firsts, count = indexing.first_equal(torch.cat([cells, wanted])), cells.shape[0]
        firsts = indexing.take(firsts, indexing.numbers(wanted.shape[0], wanted) + count)
        return torch.minimum(firsts, indexing.full(1, count, firsts))
    ordered, order = torch.sort(torch.cat([cells, cells.new_full((1,), 2**63 - 1)]), stable=True)
    at = torch.searchsorted(ordered, wanted)
    return torch.where(ordered[at] == wanted, order[at], order[-1:])


def _cells(sites: torch.Tensor, grid: Sequence[int]) -> torch.Tensor:
    cells = sites[0].long()
    for axis in range(1, len(grid)):
        cells = cells * grid[axis] + sites[axis]
    return cells


@per_index
def _find_own_rows(sites: torch.Tensor, grid: Sequence[int]) -> FrozenIndex:
    return freeze(find_rows(sites, sites, grid))


def find_repeats(sites: FrozenIndex, grid: tuple[int, ...], may_repeat: bool) -> FrozenIndex | None:
    """Return the first row of each row's site, or None if the sites are distinct.

    A site outside the grid is an error, and so is a repeated one unless `may_repeat`.
    """
    if sites._grid == grid:
        return None
    columns = unwrap(sites)
    try:
        check_sites(Sparse(sites, columns.new_empty((columns.shape[1], 0)), (*grid, 0)))
    except OutOfRangeError:
        raise
    except InvalidArgumentError:
        found: FrozenIndex = _find_own_rows(sites, grid)
        repeated = (unwrap(found) != _row_numbers(columns)).nonzero()
        if not len(repeated):
            raise
        if may_repeat:
            return found
        firsts, row = unwrap(found), int(repeated[0])
        raise InvalidArgumentError(
            f"indices: rows {int(firsts[row])} and {row} are duplicates of the site {columns[:, row].tolist()}; "
            "add up their features first with x = x.coalesce()"
        ) from None
    return None


def _row_numbers(sites: torch.Tensor) -> torch.Tensor:
    return torch.arange(sites.shape[1], device=sites.device)


@torch.library.custom_op("phikernels_nn::first_rows", mutates_args=())
def _first_rows(
    sites: torch.Tensor, others: torch.Tensor | None, grid: Sequence[int], may_repeat: bool
) -> torch.Tensor:
    """Check the sites, and return for each row of `sites`, and then of `others`, the first row with the same site.

    If the two are equal, each row of `others` gets its own counterpart, even at a repeated site.
    """
    if others is None:
        found = find_repeats(snapshot(sites), tuple(grid), may_repeat)
        return _row_numbers(sites) if found is None else unwrap(found).clone()
    if torch.equal(sites, others):
        return _row_numbers(sites).repeat(2)
    for each in (sites, others):
        find_repeats(snapshot(each), tuple(grid), may_repeat)
    joined = torch.cat([sites, others], dim=1)
    return find_rows(joined, joined, grid)


@_first_rows.register_fake
def _(sites: torch.Tensor, others: torch.Tensor | None, grid: Sequence[int], may_repeat: bool) -> torch.Tensor:
    return sites.new_empty(sites.shape[1] + (0 if others is None else others.shape[1]), dtype=torch.int64)


@torch.library.custom_op("phikernels_nn::same_sites", mutates_args=())
def _same_sites(sites: torch.Tensor, others: torch.Tensor, message: str) -> torch.Tensor:
    """Return True if the two are equal, and otherwise raise an error with the message."""
    if not torch.equal(sites, others):
        raise InvalidArgumentError(message)
    return sites.new_ones((), dtype=torch.bool)


@_same_sites.register_fake
def _(sites: torch.Tensor, others: torch.Tensor, message: str) -> torch.Tensor:
    return sites.new_empty((), dtype=torch.bool)


def _plain_first_rows(
    sites: torch.Tensor, others: torch.Tensor | None, grid: Sequence[int], may_repeat: bool
) -> torch.Tensor:
    if others is None:
        firsts = indexing.first_equal(_cells(inside(sites, grid), grid))
        return firsts if may_repeat else indexing.checked(firsts, firsts != _row_numbers(sites), "a site is repeated")
    joined = torch.cat([sites.long(), others.long()], dim=1)
    rows = _row_numbers(joined)
    counterparts = torch.where(rows < sites.shape[1], rows, rows - sites.shape[1])
    are_equal = indexing.differences(sites, others).long().sum() == 0
    return torch.where(are_equal, counterparts, _plain_first_rows(joined, None, grid, True))


def _plain_same_sites(sites: torch.Tensor, others: torch.Tensor, message: str) -> torch.Tensor:
    return indexing.checked_equal(indexing.full(1, 1, sites), sites, others, message)[0] > 0


def _for_each_sample(operator: Any, info: Any, axes: Sequence[Any], *arguments: Any) -> tuple[torch.Tensor, int]:
    """Serve `vmap`. torch's own loop would print a warning."""
    size, pairs = info.batch_size, zip(arguments, axes, strict=True)
    batches = [each.unbind(axis) if type(axis) is int else [each] * size for each, axis in pairs]
    return torch.stack(list(map(operator, *batches))), 0


def _with_form(operator: Any, form: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    torch.library.register_vmap(operator, functools.partial(_for_each_sample, operator))
    operator_forms[operator] = form
    return lambda *arguments: (form if is_exporting_onnx() else operator)(*arguments)


first_rows = _with_form(torch.ops.phikernels_nn.first_rows.default, _plain_first_rows)
same_sites = _with_form(torch.ops.phikernels_nn.same_sites.default, _plain_same_sites)
