"""What sparse convolution and pooling share: their geometry attributes, and the checks on a rulebook."""

import functools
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
from phikernels.tensors.rulebooks import Rulebook

PerAxis: TypeAlias = int | tuple[int, ...]

RULEBOOK = Meta((3, None), "int32")


def per_axis(name: str, value: Any, least: int) -> tuple[int, int, int]:
    return attributes.triple(name, value, functools.partial(attributes.integer, low=least, high=MAX_EXTENT))


def normalize_window(paddings: Any, dilations: Any, strides: Any) -> dict[str, Any]:
    return {
        "paddings": per_axis("paddings", paddings, 0),
        "dilations": per_axis("dilations", dilations, 1),
        "strides": per_axis("strides", strides, 1),
    }


def require_voxels(name: str, meta: Meta) -> None:
    if meta.layout is not Layout.SPARSE_COO or meta.ndim != 5 or meta.sparse_dims != 4:
        raise InvalidArgumentError(
            f"{name} must be a sparse_coo tensor [N, D, H, W, C] with indices (batch, z, y, x), got {meta}"
        )


def output_grid(
    name: str, x: Meta, kernel_sizes: Any, paddings: Any, dilations: Any, strides: Any, *, subm: bool = False
) -> tuple[int, ...]:
    """The output's (batch, depth, height, width), if the windows fit the grid of `x` and the limits."""
    require_voxels(name, x)
    geometry = Geometry(x.shape[:4], kernel_sizes, paddings, dilations, strides)
    require_within(f"the volume of a kernel with kernel_sizes {kernel_sizes}", geometry.volume, MAX_KERNEL_VOLUME)
    padded = [extent + 2 * padding for extent, padding in zip(x.shape[1:4], paddings, strict=True)]
    cause = f"{name} with paddings {paddings} and dilations {dilations}"
    require_within(f"the longest axis of {cause}", max(padded), MAX_EXTENT)
    require_within(f"the number of cells in {cause}", x.shape[0] * math.prod(padded), MAX_CELLS)
    if min(geometry.out_grid[1:]) < 1:
        raise InvalidArgumentError(
            f"a kernel with kernel_sizes {kernel_sizes} is larger than the grid {x.shape[1:4]} of {cause}"
        )
    # A symbolic count is left alone: comparing it would pin a traced graph to its size.
    if type(x.nnz) is int and not subm:
        reach = min(x.nnz * _outputs_per_site(geometry), math.prod(geometry.out_grid))
        require_within(f"the number of output sites that {cause} may reach", reach, MAX_ROWS)
    return geometry.out_grid


def _outputs_per_site(geometry: Geometry) -> int:
    """At most. On each axis, only one tap in every `stride / gcd(stride, dilation)` lands on an output."""
    axes = zip(geometry.kernel_sizes, geometry.strides, geometry.dilations, strict=True)
    return math.prod(math.ceil(size / (stride // math.gcd(stride, gap))) for size, stride, gap in axes)


def require_rulebook(rulebook: Meta | None, out_grad: Meta) -> None:
    require_within("the number of rows in out_grad", out_grad.shape[0], MAX_ROWS)
    if rulebook is not None:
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

    table.cached((check_table, extents), check, evictable=True)


def _check_table(name: str, table: Any, taps: int, in_rows: int, out_rows: int) -> None:
    for values, what, count in zip(table, ("tap", "input row", "output row"), (taps, in_rows, out_rows), strict=True):
        if (wrong := np.flatnonzero((values < 0) | (values >= count))).size:
            raise OutOfRangeError(
                f"{name}: column {wrong[0]} has {what} {values[wrong[0]]}, out of the range [0, {count})"
            )
        if what != "tap":
            # Kernels rely on this to work on a tap's pairs all at once.
            keys = np.sort(table[0].astype(np.int64) * count + values.astype(np.int64))
            if (repeats := keys[1:][keys[1:] == keys[:-1]]).size:
                tap, row = divmod(int(repeats[0]), count)
                raise InvalidArgumentError(f"{name}: {what} {row} occurs twice under tap {tap}")
