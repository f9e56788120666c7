"""The tensor that sparse layers pass to each other."""

from collections.abc import Sequence
from typing import Any

import torch

from phikernels.errors import InvalidArgumentError, OutOfRangeError
from phikernels.torch.memory.crossing import is_integral
from phikernels.torch.memory.indexes import FrozenIndex, Index, derived, freeze, unwrap
from phikernels.torch.memory.operands import as_part
from phikernels.torch.nn.sites import Grid, Repeats, Sites, has_data, is_certain, repeats_in, require_distinct
from phikernels.torch.nn.windows import DIMENSIONS


def _sites_from(given: Index, ndim: int | None = None) -> Sites:
    indices = as_part("indices", given)
    rows = unwrap(indices)
    if rows.ndim != 2 or rows.shape[1] - 1 not in ([ndim] if ndim else DIMENSIONS) or not is_integral(rows):
        raise InvalidArgumentError(
            "indices must be integer rows of a batch number and a coordinate for each axis of spatial_shape, "
            f"got {rows.dtype} of shape {tuple(rows.shape)}"
        )
    if isinstance(indices, FrozenIndex):
        return Sites(frozen=derived(indices, "columns", lambda each: freeze(each.T)))
    return Sites(rows=rows)


class SparseConvTensor:
    """`features[i]` at the site `indices[i]`, in `batch_size` grids of `spatial_shape`, which has 1 to 4 axes.

    A row of `indices` is the batch number and then the coordinates, such as (batch, z, y, x). `indices` may be a
    FrozenIndex. The arguments after `batch_size`, but for `indice_dict`, only tune spconv.
    """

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
        if not isinstance(features, torch.Tensor) or features.ndim != 2:
            _refuse_fx(features)
            found = f"shape {tuple(features.shape)}" if isinstance(features, torch.Tensor) else type(features).__name__
            raise InvalidArgumentError(f"features must be a torch tensor of [sites, channels], got {found}")
        self.spatial_shape = _as_shape(spatial_shape)
        self._features = features
        self._sites = indices if isinstance(indices, Sites) else _sites_from(indices, len(self.spatial_shape))
        self.batch_size = _as_size("batch_size", batch_size)
        # Under each `indice_key`, where an inverse convolution returns to.
        self.indice_dict = {} if indice_dict is None else indice_dict

    @classmethod
    def from_dense(cls, x: torch.Tensor) -> "SparseConvTensor":
        """Take the cells of an `[N, *spatial_shape, C]` tensor that are not all zero."""
        occupied = (x != 0).any(dim=-1)
        return cls(x[occupied], occupied.nonzero().int().contiguous(), x.shape[1:-1], x.shape[0])

    @property
    def features(self) -> torch.Tensor:
        return self._features

    @features.setter
    def features(self, features: torch.Tensor) -> None:
        raise InvalidArgumentError("features cannot be set; write x = x.replace_feature(features)")

    @property
    def indices(self) -> torch.Tensor:
        return self._sites.rows()

    @indices.setter
    def indices(self, indices: Index) -> None:
        self._sites = _sites_from(indices)

    def _with(
        self, features: torch.Tensor, sites: Sites, spatial_shape: Sequence[int], indice_dict: dict[Any, Any]
    ) -> "SparseConvTensor":
        """Make a tensor that follows from this one. Every method and layer makes its result here."""
        return SparseConvTensor(features, sites, spatial_shape, self.batch_size, indice_dict=indice_dict)

    def _placed(self) -> tuple[FrozenIndex, Grid]:
        """Return the sites and the grid, once they are known to fit the features. Any of them may have been set."""
        sites, rows = self._sites.frozen(), self.features.shape[0]
        grid = (_as_size("batch_size", self.batch_size), *_as_shape(self.spatial_shape))
        if sites.shape[0] != len(grid):
            raise InvalidArgumentError(
                f"indices must have {len(grid)} columns to go with spatial_shape {grid[1:]}, got {sites.shape[0]}"
            )
        if self.features.ndim != 2 or is_certain(sites.shape[1] != rows):
            raise InvalidArgumentError(
                f"features: the values must have shape [{sites.shape[1]}, channels], with a row for each row of "
                f"indices; got {tuple(self.features.shape)}"
            )
        return sites, grid

    def replace_feature(self, feature: torch.Tensor) -> "SparseConvTensor":
        """Put other features on the same sites, which keep their rulebooks."""
        return self._with(feature, self._sites, self.spatial_shape, self.indice_dict)

    def select_by_index(self, valid_indices: torch.Tensor) -> "SparseConvTensor":
        """Keep the rows that a boolean mask or a list of row numbers selects. Inverse convolutions still work."""
        (sites, _), rows = self._placed(), unwrap(as_part("valid_indices", valid_indices))
        is_mask = rows.dtype == torch.bool
        # torch makes floats of an empty list.
        rows = rows.long() if not is_mask and is_certain(rows.numel() == 0) else rows
        if rows.ndim != 1 or (is_certain(rows.shape[0] != sites.shape[1]) if is_mask else not is_integral(rows)):
            raise InvalidArgumentError(
                f"valid_indices must be a mask of shape ({sites.shape[1]},) or a vector of row numbers, "
                f"got {rows.dtype} of shape {tuple(rows.shape)}"
            )
        columns, rows = unwrap(sites), rows.nonzero()[:, 0] if is_mask else rows.long()
        if has_data(rows) and len(rows) and not -columns.shape[1] <= rows.min() <= rows.max() < columns.shape[1]:
            raise OutOfRangeError(f"valid_indices has row numbers outside the tensor's {columns.shape[1]} rows")
        features, kept = self.features[rows.to(self.features.device)], freeze(columns[:, rows.to(columns.device)])
        return self._with(features, Sites(kept), self.spatial_shape, dict(self.indice_dict))

    def coalesce(self) -> "SparseConvTensor":
        """Add up the rows of each repeated site. The sites keep the order of their first rows."""
        repeats = repeats_in(*self._placed())
        if repeats is None:
            return self.replace_feature(self.features)
        sites = Sites.distinct(repeats.sites)
        return self._with(repeats.merged(self.features), sites, self.spatial_shape, dict(self.indice_dict))

    def detach(self) -> "SparseConvTensor":
        return self.replace_feature(self.features.detach())

    def to(self, *args: Any, **kwargs: Any) -> "SparseConvTensor":
        """Convert the features as `torch.Tensor.to` does. The sites and `indice_dict` follow them to their device."""
        features, sites = self.features.to(*args, **kwargs), unwrap(self._sites.frozen())
        if features.device == sites.device:
            return self.replace_feature(features)
        steps = {
            key: each.to(features.device) if hasattr(each, "to") else each for key, each in self.indice_dict.items()
        }
        return self._with(features, Sites(freeze(sites.to(features.device))), self.spatial_shape, steps)

    def cpu(self) -> "SparseConvTensor":
        return self.to("cpu")

    def cuda(self, device: Any = None) -> "SparseConvTensor":
        return self.to("cuda" if device is None else device)

    def dense(self, channels_first: bool = True) -> torch.Tensor:
        """Return `[N, C, *spatial_shape]`, or `[N, *spatial_shape, C]`, with zeros where there is no site."""
        features, (sites, grid) = self.features, self._placed()
        # torch would wrap a negative coordinate round, and keep either row of a repeated site.
        require_distinct(sites, grid)
        where = tuple(unwrap(sites).to(features.device, torch.int64))
        if not channels_first:
            return features.new_zeros((*grid, features.shape[1])).index_put_(where, features)
        dense = features.new_zeros((grid[0], features.shape[1], *grid[1:]))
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


def _as_size(name: str, size: Any) -> Any:
    """Models often compute sizes with NumPy or torch. A symbolic size stays one."""
    if isinstance(size, (int, torch.SymInt)):
        return size
    try:
        return int(size)
    except (TypeError, ValueError, OverflowError):
        raise InvalidArgumentError(f"{name} must hold integers, got {size!r}") from None


def _as_shape(shape: Any) -> list[int]:
    if not hasattr(shape, "__len__") or len(shape) not in DIMENSIONS:
        raise InvalidArgumentError(f"spatial_shape must be a sequence of 1 to 4 extents, got {shape!r}")
    return [_as_size("spatial_shape", extent) for extent in shape]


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

    If all have the same sites in the same order, their features are simply added.
    """
    if not tens:
        raise InvalidArgumentError("sparse_add needs at least one tensor")
    for each in tens:
        require_sparse("each operand of sparse_add", each)
    first = tens[0]
    if all(first._sites.equals(each._sites) for each in tens[1:]):
        return first.replace_feature(sum([each.features for each in tens[1:]], first.features))
    placed = [each._placed() for each in tens]
    (own, grid), channels = placed[0], first.features.shape[1]
    for each, (sites, other_grid) in zip(tens, placed, strict=True):
        if other_grid != grid or each.features.shape[1] != channels:
            raise InvalidArgumentError(
                f"tensors with different sites can be added only if their batch_size, spatial_shape and channels are "
                f"the same; got {first} and {each}"
            )
        if has_data(unwrap(sites)):
            # A site outside the grid would be mistaken for another cell.
            repeats_in(sites, grid)
    union = Repeats.of(torch.cat([unwrap(sites).to(unwrap(own)) for sites, _ in placed], dim=1), grid)
    steps = {key: step for each in reversed(tens) for key, step in each.indice_dict.items()}
    features = union.merged(torch.cat([each.features for each in tens]))
    if torch.compiler.is_compiling() and is_certain(own.shape[1] > 1):
        # Batch normalisation asks whether it has enough rows, which a compiled graph could not tell otherwise.
        torch._check(features.shape[0] > 1)
    return first._with(features, Sites.distinct(union.sites), grid[1:], steps)
