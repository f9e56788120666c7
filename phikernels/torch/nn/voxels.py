"""The tensor that sparse layers pass to each other."""

from collections.abc import Sequence
from typing import Any

import torch

from phikernels.errors import InvalidArgumentError
from phikernels.torch.crossing import is_integral, is_traced
from phikernels.torch.indexes import FrozenIndex, Index, derived, freeze, remember, snapshot, unwrap
from phikernels.torch.kernel_calls import check_sites
from phikernels.torch.operands import Sparse, as_part


class Sites:
    """The sites that tensors share: frozen as `[4, n]` until somebody holds their `[n, 4]` rows, and may edit them."""

    def __init__(self, frozen: Any = None, rows: Any = None) -> None:
        self._frozen, self._rows = frozen, rows

    def rows(self) -> torch.Tensor:
        if self._rows is None:
            self._rows = remember(self._frozen, unwrap(self._frozen).T.clone(memory_format=torch.contiguous_format))
        rows: torch.Tensor = self._rows
        return rows

    def frozen(self) -> FrozenIndex:
        frozen: FrozenIndex = self._frozen if self._rows is None else snapshot(self._rows.T)
        return frozen


def _sites_from(given: Index | Sites) -> Sites:
    if isinstance(given, Sites):
        return given
    indices = as_part("indices", given)
    rows = unwrap(indices)
    if rows.ndim != 2 or rows.shape[1] != 4 or not is_integral(rows):
        raise InvalidArgumentError(
            f"indices must be integer rows of (batch, z, y, x), got {rows.dtype} of shape {tuple(rows.shape)}"
        )
    if isinstance(indices, FrozenIndex):
        return Sites(frozen=derived(indices, "columns", lambda each: freeze(each.T)))
    return Sites(rows=rows)


class SparseConvTensor:
    """`features[i]` at the site `indices[i]`, a row of (batch, z, y, x), in `batch_size` grids of `spatial_shape`.

    `indices` may be a FrozenIndex. The arguments after `batch_size`, but for `indice_dict`, only tune spconv.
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
        if features.ndim != 2:
            raise InvalidArgumentError(f"features must be [sites, channels], got shape {tuple(features.shape)}")
        if len(spatial_shape) != 3:
            raise InvalidArgumentError(f"spatial_shape must be (depth, height, width), got {spatial_shape!r}")
        self._features, self._sites = features, _sites_from(indices)
        self.spatial_shape = [_as_size(extent) for extent in spatial_shape]
        self.batch_size = _as_size(batch_size)
        # Under each `indice_key`, where an inverse convolution returns to.
        self.indice_dict = {} if indice_dict is None else indice_dict

    @classmethod
    def from_dense(cls, x: torch.Tensor) -> "SparseConvTensor":
        """The cells of an `[N, D, H, W, C]` tensor that are not all zero."""
        occupied = (x != 0).any(dim=-1)
        return cls(x[occupied], occupied.nonzero().int(), x.shape[1:-1], x.shape[0])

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

    def replace_feature(self, feature: torch.Tensor) -> "SparseConvTensor":
        """Other features on the same sites, with their rulebooks."""
        return SparseConvTensor(feature, self._sites, self.spatial_shape, self.batch_size, indice_dict=self.indice_dict)

    def dense(self, channels_first: bool = True) -> torch.Tensor:
        """`[N, C, D, H, W]`, or `[N, D, H, W, C]`, with zeros where there is no site."""
        features, grid = self.features, (self.batch_size, *self.spatial_shape)
        sparse = as_sparse(self)
        # torch would wrap a negative coordinate round, and keep either row of a repeated site.
        if not is_traced([features]):
            check_sites(sparse)
        batch, z, y, x = unwrap(sparse.indices).to(features.device, torch.int64)
        if not channels_first:
            return features.new_zeros((*grid, features.shape[1])).index_put_((batch, z, y, x), features)
        dense = features.new_zeros((grid[0], features.shape[1], *grid[1:]))
        dense[batch, :, z, y, x] = features
        return dense

    def __add__(self, other: "SparseConvTensor | torch.Tensor") -> "SparseConvTensor":
        """Adds the features row by row, as spconv does."""
        return self.replace_feature(self.features + (other.features if isinstance(other, SparseConvTensor) else other))

    __radd__ = __add__

    def __repr__(self) -> str:
        rows, channels = self.features.shape
        return f"SparseConvTensor({rows} sites of {channels} channels in {self.batch_size} x {self.spatial_shape})"


def _as_size(size: Any) -> Any:
    """Models often compute sizes with NumPy or torch. A symbolic size stays one."""
    return size if isinstance(size, (int, torch.SymInt)) else int(size)


def as_sparse(x: SparseConvTensor) -> Sparse:
    if not isinstance(x, SparseConvTensor):
        raise InvalidArgumentError(f"a sparse layer's input must be a SparseConvTensor, got {type(x).__name__}")
    return Sparse(x._sites.frozen(), x.features, (x.batch_size, *x.spatial_shape, x.features.shape[1]))


def from_sparse(sparse: Sparse, indice_dict: dict[Any, Any]) -> SparseConvTensor:
    sites = Sites(frozen=sparse.indices)
    return SparseConvTensor(sparse.values, sites, sparse.shape[1:4], sparse.shape[0], indice_dict=indice_dict)
