"""What sparse convolution and pooling share: their geometry attributes, and the checks on a rulebook."""

import math
from typing import Any, TypeAlias

import numpy as np

from phikernels.core import attributes
from phikernels.core.dtypes import can_index
from phikernels.core.geometry import Geometry
from phikernels.core.layouts import Layout
from phikernels.core.limits import MAX_CELLS, MAX_EXTENT, MAX_KERNEL_VOLUME, MAX_ROWS, require_within
from phikernels.core.metas import Meta
from phikernels.errors import InvalidArgumentError, OutOfRangeError
from phikernels.opdefs.checks import require_dense
from phikernels.registry.places import kind_of
from phikernels.tensors.base import Tensor, same_content
from phikernels.tensors.rulebooks import CHECKED, Rulebook

PerAxis: TypeAlias = int | tuple[int, ...]

RULEBOOK = Meta((3, None), "int32")
COUNTS = {1: "one", 2: "two", 3: "three", 4: "four"}


def per_axis(name: str, value: Any, least: int, axes: int = 3) -> tuple[int, ...]:
    """Return an integer for each axis, from one integer or that many."""
    is_several = isinstance(value, (list, tuple, range)) or getattr(value, "ndim", 0) == 1
    if is_several and len(value) != axes:
        raise InvalidArgumentError(f"{name} must be one number or {COUNTS[axes]} in a sequence, got {value!r}")
    return tuple(
        [attributes.integer(name, each, least, MAX_EXTENT) for each in (value if is_several else [value] * axes)]
    )


def normalize_window(paddings: Any, dilations: Any, strides: Any, axes: int = 3) -> dict[str, Any]:
    window = {"paddings": paddings, "dilations": dilations, "strides": strides}
    for (name, value), least in zip(window.items(), (0, 1, 1), strict=True):
        # This runs for each new number of sites, and a layer's attributes are canonical already.
        is_canonical = type(value) is tuple and tuple(map(type, value)) == (int,) * axes
        if not (is_canonical and least <= min(value) and max(value) <= MAX_EXTENT):
            window[name] = per_axis(name, value, least, axes)
    return window


def centred_paddings(kernel_sizes: tuple[int, ...], window: dict[str, Any]) -> tuple[int, ...]:
    """Return the paddings with which a submanifold window is centred on its output."""
    paddings = []
    for size, gap, stride in zip(kernel_sizes, window["dilations"], window["strides"], strict=True):
        if size % 2 == 0:
            raise InvalidArgumentError(f"subm needs a kernel of odd sizes, so that it has a centre; got {kernel_sizes}")
        if stride != 1:
            raise InvalidArgumentError(f"subm keeps the input's sites, so strides must be 1; got {window['strides']}")
        paddings.append(gap * (size // 2))
    return tuple(paddings)


def require_voxels(name: str, meta: Meta) -> None:
    if meta.layout is not Layout.SPARSE_COO or len(meta.shape) != 5 or meta.sparse_dims != 4:
        raise InvalidArgumentError(
            f"{name} must be a sparse_coo tensor [N, D, H, W, C] with indices (batch, z, y, x), got {meta}"
        )


def output_grid(
    name: str, x: Meta, kernel_sizes: Any, paddings: Any, dilations: Any, strides: Any, *, subm: bool = False
) -> tuple[int, ...]:
    """Return the output's (batch, depth, height, width), if `x` is in three dimensions and the windows fit."""
    require_voxels(name, x)
    return checked_out_grid(name, Geometry(x.shape[:4], kernel_sizes, paddings, dilations, strides, subm), x.nnz)


def checked_out_grid(name: str, geometry: Geometry, nnz: int | None) -> tuple[int, ...]:
    """Return the output's grid, if the windows fit the input's grid and the limits.

    Any size may be a symbol, which can be compared with a limit but not always with another size. So this takes no
    minimum or maximum of sizes. It runs for each new number of sites, so it writes a message only for an error.
    """
    grid, sizes, paddings = geometry[:3]
    volume, out_grid = math.prod(sizes), geometry.out_grid
    if volume > MAX_KERNEL_VOLUME:
        require_within(f"the volume of a kernel with kernel_sizes {sizes}", volume, MAX_KERNEL_VOLUME)
    # Windows slide over the input, or over the output if they are transposed.
    cells = grid[0]
    for extent, padding in zip(geometry.transposed_shape or grid[1:], paddings, strict=True):
        cells *= (padded := extent + 2 * padding)
        if padded > MAX_EXTENT:
            require_within(f"the longest axis of {_padded_grid(name, geometry)}", padded, MAX_EXTENT)
    if cells > MAX_CELLS:
        require_within(f"the number of cells in {_padded_grid(name, geometry)}", cells, MAX_CELLS)
    for extent in out_grid[1:]:
        if extent < 1:
            raise InvalidArgumentError(
                f"a kernel with kernel_sizes {sizes} is larger than the grid {grid[1:]} of "
                f"{_padded_grid(name, geometry)}"
            )
    # A symbolic count is left alone: comparing it would pin a traced graph to its size.
    if type(nnz) is int and not geometry.subm and nnz * volume > MAX_ROWS and math.prod(out_grid) > MAX_ROWS:
        most = nnz * geometry.most_outputs_per_site
        require_within(f"the number of output sites that {_padded_grid(name, geometry)} may reach", most, MAX_ROWS)
    return out_grid


def _padded_grid(name: str, geometry: Geometry) -> str:
    grid = name if geometry.transposed_shape is None else f"transposed_shape {geometry.transposed_shape}"
    return f"{grid} with paddings {geometry.paddings} and dilations {geometry.dilations}"


def require_rulebook(rulebook: Meta | None, out_grad: Meta) -> None:
    require_within("the number of rows in out_grad", out_grad.shape[0], MAX_ROWS)
    if rulebook is not None and rulebook != RULEBOOK:
        require_table("rulebook", rulebook)


def require_table(name: str, table: Meta) -> None:
    require_dense(name, table)
    if table.ndim != 2 or table.shape[0] != 3 or not can_index(table.dtype, table.shape):
        raise InvalidArgumentError(f"{name} must be integers of shape [3, n], got {table}")


def validate_rulebook(x: Tensor, rulebook: Tensor | None, geometry: Geometry, **outputs: Tensor) -> None:
    """A returned rulebook must be the one for these sites and this geometry; a plain table must stay in bounds."""
    if isinstance(rulebook, Rulebook):
        for field, built, asked in zip(Geometry._fields, rulebook.geometry, geometry, strict=True):
            if built != asked:
                raise InvalidArgumentError(f"rulebook was built for {field}={built}, not {field}={asked}")
        if not same_content(rulebook.sites, x.indices):
            raise InvalidArgumentError("rulebook was built for other sites than those of x")
        rulebook.check_outputs(**outputs)
    elif rulebook is not None:
        check_table("rulebook", rulebook, geometry.volume, x.data.shape[0], outputs["out_grad"].shape[0])


def check_table(name: str, table: Tensor, *extents: int) -> None:
    """Check a plain table against the numbers of taps, input rows and output rows. A frozen one is read once."""

    def check() -> None:
        if not kind_of(table.place).table_is_valid(table.data, *extents):
            _check_table(name, table.numpy(), *extents)

    table.cached((CHECKED, extents), check, evictable=True)


def _check_table(name: str, table: Any, taps: int, in_rows: int, out_rows: int) -> None:
    for values, what, count in zip(table, ("tap", "input row", "output row"), (taps, in_rows, out_rows), strict=True):
        if (wrong := np.flatnonzero((values < 0) | (values >= count))).size:
            raise OutOfRangeError(
                f"{name}: column {wrong[0]} has {what} {values[wrong[0]]}, out of the range [0, {count})"
            )
        if what != "tap":
            # Kernels rely on this to work on a tap's pairs all at once.
            keys = table[0].astype(np.int64) * count + values.astype(np.int64)
            if (keys[1:] > keys[:-1]).all():
                continue
            keys.sort()
            if (repeats := keys[1:][keys[1:] == keys[:-1]]).size:
                tap, row = divmod(int(repeats[0]), count)
                raise InvalidArgumentError(f"{name}: {what} {row} occurs twice under tap {tap}")
