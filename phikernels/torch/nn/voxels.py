"""The tensor that sparse layers pass to each other."""

import functools
import math
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from phikernels.errors import InvalidArgumentError, OutOfRangeError
from phikernels.torch import internals
from phikernels.torch.memory.crossing import is_integral
from phikernels.torch.memory.indexes import FrozenIndex, Index, freeze, per_index, unwrap
from phikernels.torch.memory.operands import as_part
from phikernels.torch.modes import is_traced
from phikernels.torch.nn import pytrees
from phikernels.torch.nn.checks import first_rows, same_sites
from phikernels.torch.nn.dialects import Dialect
from phikernels.torch.nn.sites import (
    Grid,
    Placed,
    Repeats,
    Sites,
    columns_of,
    has_data,
    is_all,
    is_certain,
    is_same_grid,
)
from phikernels.torch.nn.windows import DIMENSIONS, Step, Windows


class SparseConvTensor:
    """Hold `features[i]` at the site `indices[i]`, in `batch_size` grids of `spatial_shape`, which has 1 to 4 axes.

    `features` is `[sites, channels]`. A row of `indices` is the batch number and then the coordinates, such as
    (batch, z, y, x), in any integer type or as a FrozenIndex. Layers refuse a site that is repeated or outside the
    grid. `indice_dict` holds what inverse convolutions need. The other arguments only tune spconv, and are not used.

    It is a pytree and a dataclass, so torch.export, DDP and FSDP see the tensors in it. For torch.export,
    `dynamic_shapes` describes a new one as a list of two: `features`, then `indices`.
    """

    _dialect = Dialect()
    __dataclass_fields__ = pytrees.dataclass_fields("features", "indices", "spatial_shape", "batch_size", "indice_dict")
    __dataclass_params__ = pytrees.DATACLASS_PARAMS

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        pytrees.register(cls)

    def __init__(
        self,
        features: torch.Tensor,
        indices: Any,
        spatial_shape: Sequence[int],
        batch_size: int,
        grid: Any = None,
        voxel_num: Any = None,
        indice_dict: dict[Any, Any] | None = None,
        benchmark: bool = False,
        permanent_thrust_allocator: bool = False,
        enable_timer: bool = False,
        force_algo: Any = None,
    ) -> None:
        self._features = _as_features(features)
        self.batch_size, *self.spatial_shape = as_grid(batch_size, spatial_shape)
        self._sites = _sites_from(indices, len(self.spatial_shape))
        self.indice_dict = {} if indice_dict is None else indice_dict

    @classmethod
    def _of(cls, features: torch.Tensor, sites: Sites, grid: Grid, indice_dict: dict[Any, Any]) -> Self:
        made = object.__new__(cls)
        made._features, made._sites, made.indice_dict = features, sites, indice_dict
        made.batch_size, made.spatial_shape = grid[0], list(grid[1:])
        return made

    def _with(
        self, features: torch.Tensor, sites: Sites, grid: Grid, indice_dict: dict[Any, Any]
    ) -> "SparseConvTensor":
        """Make a tensor that follows from this one. Every method and layer makes its result here."""
        return SparseConvTensor._of(features, sites, grid, indice_dict)

    @classmethod
    def from_dense(cls, x: torch.Tensor) -> "SparseConvTensor":
        """Take the cells of an `[N, *spatial_shape, C]` tensor that are not all zero."""
        occupied = (x != 0).any(dim=-1)
        return cls(x[occupied], occupied.nonzero().int().contiguous(), x.shape[1:-1], x.shape[0])

    @property
    def features(self) -> torch.Tensor:
        """Get or set the `[sites, channels]` values. `replace_feature` leaves this tensor as it is."""
        return self._features

    @features.setter
    def features(self, features: torch.Tensor) -> None:
        self._features = _as_features(features)

    @property
    def indices(self) -> torch.Tensor:
        """Get or set the `[sites, 1 + ndim]` rows of sites. Editing them in place moves the sites.

        Tensors with the same sites may share them, as after `replace_feature`, a norm or a kernel of size 1.
        """
        return self._sites.rows()

    @indices.setter
    def indices(self, indices: Index) -> None:
        self._sites = _sites_from(indices)

    def _grid(self) -> Grid:
        return as_grid(self.batch_size, self.spatial_shape)

    def _frozen(self) -> FrozenIndex:
        """Return the sites, once they are known to fit the features and the grid. Any of them may have been set."""
        sites, shape = self._sites.frozen(), self._features.shape
        columns, rows = sites.shape
        if columns != len(self.spatial_shape) + 1:
            raise InvalidArgumentError(
                f"indices must have {len(self.spatial_shape) + 1} columns to go with spatial_shape "
                f"{tuple(self.spatial_shape)}, got {columns}"
            )
        if len(shape) != 2 or is_certain(rows != shape[0]):
            raise InvalidArgumentError(
                f"features: the values must have shape [{rows}, channels], with a row for each row of indices; "
                f"got {tuple(shape)}"
            )
        return sites

    def _placed(self, may_repeat: bool) -> Placed:
        grid = as_grid(self.batch_size, self.spatial_shape)
        return self._sites.placed(self._frozen(), grid, may_repeat)

    def replace_feature(self, feature: torch.Tensor) -> "SparseConvTensor":
        """Put other features on the same sites, which keep their rulebooks."""
        return self._with(_as_features(feature), self._sites, (self.batch_size, *self.spatial_shape), self.indice_dict)

    def select_by_index(self, valid_indices: torch.Tensor) -> "SparseConvTensor":
        """Keep the rows that a boolean mask or a list of row numbers selects. Inverse convolutions still work."""
        sites, rows = self._frozen(), unwrap(as_part("valid_indices", valid_indices))
        is_mask = rows.dtype == torch.bool
        # torch makes floats of an empty list.
        rows = rows.long() if not is_mask and is_certain(rows.numel() == 0) else rows
        if rows.ndim != 1 or (is_certain(rows.shape[0] != sites.shape[1]) if is_mask else not is_integral(rows)):
            raise InvalidArgumentError(
                f"valid_indices must be a mask of shape ({sites.shape[1]},) or a vector of row numbers, "
                f"got {rows.dtype} of shape {tuple(rows.shape)}"
            )
        columns, rows = unwrap(sites), rows.nonzero()[:, 0] if is_mask else rows.long()
        if has_data(rows) and not is_all((-columns.shape[1] <= rows) & (rows < columns.shape[1])):
            raise OutOfRangeError(f"valid_indices has row numbers outside the tensor's {columns.shape[1]} rows")
        features, kept = self.features[rows.to(self.features.device)], freeze(columns[:, rows.to(columns.device)])
        return self._with(features, Sites(kept), self._grid(), dict(self.indice_dict))

    def coalesce(self) -> "SparseConvTensor":
        """Add up the rows of each repeated site. The sites keep the order of their first rows."""
        _, grid, repeats = self._placed(may_repeat=True)
        if repeats is None:
            return self.replace_feature(self.features)
        sites = Sites(repeats.sites, placed=Placed(repeats.sites, grid))
        return self._with(repeats.merged(self.features), sites, grid, dict(self.indice_dict))

    def detach(self) -> "SparseConvTensor":
        """Detach the features from autograd."""
        return self.replace_feature(self.features.detach())

    def to(self, *args: Any, **kwargs: Any) -> "SparseConvTensor":
        """Convert the features as `torch.Tensor.to` does. The sites and `indice_dict` follow them to their device."""
        features, sites = self.features.to(*args, **kwargs), unwrap(self._sites.frozen())
        if features.device == sites.device:
            return self.replace_feature(features)
        steps = {
            key: each.to(features.device) if hasattr(each, "to") else each for key, each in self.indice_dict.items()
        }
        return self._with(features, Sites(freeze(sites.to(features.device))), self._grid(), steps)

    def cpu(self) -> "SparseConvTensor":
        """Move the tensor to the host."""
        return self.to("cpu")

    def cuda(self, device: Any = None) -> "SparseConvTensor":
        """Move the tensor to a GPU."""
        return self.to("cuda" if device is None else device)

    def dense(self, channels_first: bool = True) -> torch.Tensor:
        """Return `[N, C, *spatial_shape]`, or `[N, *spatial_shape, C]`, with zeros where there is no site."""
        # torch would wrap a negative coordinate round, and keep either row of a repeated site.
        features, (sites, grid, repeats) = self.features, self._placed(self._dialect.is_lenient)
        if repeats is not None:
            features, sites = features[repeats.lasts().to(features.device)], repeats.sites
        where, channels = unwrap(sites).to(features.device, torch.int64).unbind(), features.shape[1]
        if is_traced([features]):
            # Under vmap, the assignment below would mix the samples, and could not take a batch of sites.
            dense = features.new_zeros((*grid, channels)).index_put(where, features)
            return dense.movedim(len(grid), 1).contiguous() if channels_first else dense
        if not channels_first:
            return features.new_zeros((*grid, channels)).index_put_(where, features)
        dense = features.new_zeros((grid[0], channels, *grid[1:]))
        dense[(where[0], slice(None), *where[1:])] = features
        return dense

    def __add__(self, other: "SparseConvTensor | torch.Tensor") -> "SparseConvTensor":
        """Add another sparse tensor site by site, as `sparse_add` does. Anything else is added to the features."""
        if isinstance(other, SparseConvTensor):
            return sparse_add(self, other)
        return self.replace_feature(self.features + other)

    __radd__ = __add__

    def __repr__(self) -> str:
        # Some models keep features of more axes in `_features`.
        rows, channels = self.features.shape[0], " x ".join(map(str, self.features.shape[1:]))
        return f"SparseConvTensor({rows} sites of {channels} channels in {self.batch_size} x {self.spatial_shape})"


pytrees.register(SparseConvTensor)
# An exported program holds its example input, which `torch.export.load` reads with `weights_only`.
torch.serialization.add_safe_globals([SparseConvTensor, Sites, Step, Windows, freeze])


def _as_features(features: Any) -> torch.Tensor:
    if isinstance(features, torch.Tensor) and features.ndim == 2:
        return features
    _refuse_fx(features)
    found = f"shape {tuple(features.shape)}" if isinstance(features, torch.Tensor) else type(features).__name__
    raise InvalidArgumentError(f"features must be a torch tensor of [sites, channels], got {found}")


def _sites_from(given: Index, ndim: int | None = None) -> Sites:
    indices = as_part("indices", given)
    rows = unwrap(indices)
    if rows.ndim != 2 or rows.shape[1] - 1 not in ([ndim] if ndim else DIMENSIONS) or not is_integral(rows):
        raise InvalidArgumentError(
            "indices must be integer rows of a batch number and a coordinate for each axis of spatial_shape, "
            f"got {rows.dtype} of shape {tuple(rows.shape)}"
        )
    return Sites(_columns(indices)) if isinstance(indices, FrozenIndex) else Sites(None, rows)


@per_index
def _columns(rows: torch.Tensor) -> FrozenIndex:
    return freeze(columns_of(rows))


def as_grid(batch_size: Any, shape: Any) -> Grid:
    """Return the sizes as integers. Models often compute them with NumPy or torch. A symbolic size stays one."""
    if not hasattr(shape, "__len__") or len(shape) not in DIMENSIONS:
        raise InvalidArgumentError(f"spatial_shape must be a sequence of 1 to 4 extents, got {shape!r}")
    grid: list[Any] = []
    for size in (batch_size, *shape):
        is_ready = isinstance(size, (int, torch.SymInt))
        grid.append(size if is_ready else _as_size("spatial_shape" if grid else "batch_size", size))
    return tuple(grid)


def _as_size(name: str, size: Any) -> int:
    """Take a float for the integer from which it differs only by rounding, as `70.4 / 0.05` does in float32."""
    try:
        if isinstance(size, torch.Tensor) and is_integral(size):
            return int(size)
        if math.isclose(float(size), whole := round(float(size)), rel_tol=1e-5):
            return whole
    except (TypeError, ValueError, OverflowError, RuntimeError):
        pass
    raise InvalidArgumentError(f"{name} must hold integers, got {size!r}")


def _refuse_fx(value: Any) -> None:
    if isinstance(value, torch.fx.Proxy):
        raise InvalidArgumentError(
            "phikernels leaves out torch.fx's tracing of sparse tensors on purpose; have the Tracer's is_leaf_module "
            "return True for the modules that make or take a SparseConvTensor"
        )


def require_sparse(name: str, value: Any) -> None:
    if not isinstance(value, SparseConvTensor):
        _refuse_fx(value)
        raise InvalidArgumentError(f"{name} must be a SparseConvTensor, got {type(value).__name__}")


def sparse_add(*tens: SparseConvTensor) -> SparseConvTensor:
    """Add sparse tensors site by site. The result has the first one's rows in order, then the sites that are new.

    If all have the same sites in the same order, their features are simply added. Otherwise each site appears once,
    with the sum of all its rows.
    """
    if not tens:
        raise InvalidArgumentError("sparse_add needs at least one tensor")
    for each in tens:
        require_sparse("each operand of sparse_add", each)
    return functools.reduce(_add, tens[1:], tens[0].replace_feature(tens[0].features))


def features_on(first: SparseConvTensor, x: SparseConvTensor, message: str) -> torch.Tensor:
    """Return the features of `x`, or raise unless it has the sites of `first`. A graph checks that when it runs."""
    if first._sites.equals(x._sites):
        return x.features
    own, other = unwrap(first._frozen()), unwrap(x._frozen())
    if is_certain(own.shape[1] != other.shape[1]):
        raise InvalidArgumentError(message)
    is_same: torch.Tensor = same_sites(own, other.to(own.device), message)
    return x.features * is_same


def _add(first: SparseConvTensor, second: SparseConvTensor) -> SparseConvTensor:
    if first._sites.equals(second._sites):
        return first.replace_feature(first.features + second.features)
    grid, own = first._grid(), unwrap(first._frozen())
    is_as_wide = second.features.shape[1] == first.features.shape[1]
    if not (is_as_wide and is_same_grid(second._grid(), grid)):
        differing = "batch_size or spatial_shape" if is_as_wide else "channels"
        message = f"tensors with different sites cannot be added, because they also differ in {differing}"
        return first.replace_feature(first.features + features_on(first, second, message))
    other = unwrap(second._frozen()).to(own.device)
    union = Repeats.of(torch.cat([own, other.to(own.dtype)], dim=1), first_rows(own, other, grid, True))
    features = union.merged(torch.cat([first.features, second.features]))
    # An export presumes that an input has two rows, but its program takes fewer.
    is_presumed = internals.is_exporting() and not free_unbacked_symbols(own.shape)
    if torch.compiler.is_compiling() and not is_presumed and is_certain(own.shape[1] > 1):
        # Batch normalisation asks whether it has enough rows, which a compiled graph could not tell otherwise.
        torch._check(features.shape[0] > 1)
    return first._with(features, Sites(union.sites), grid, {**second.indice_dict, **first.indice_dict})
