"""What convolution and pooling layers share."""

from typing import Any

import torch

from phikernels.core import attributes
from phikernels.errors import InvalidArgumentError
from phikernels.torch.memory.indexes import FrozenIndex
from phikernels.torch.nn.containers import SparseModule
from phikernels.torch.nn.sites import Grid, Repeats, Sites, require_distinct
from phikernels.torch.nn.voxels import SparseConvTensor, require_sparse
from phikernels.torch.nn.windows import DIMENSIONS, Step, Windows, per_axis

VOXEL_COUNT = "max_num_voxels_during_training"


class Windowed(SparseModule):
    """A layer that slides a window over a grid of `ndim` axes.

    `algo` only tunes spconv, so it is kept and not used. Rulebooks are shared by sites and geometry; an `indice_key`
    matters only to an inverse convolution.
    """

    # The named layers set these on their classes, which also serves the instances that the first release stored.
    ndim: int
    subm = False

    def __init__(
        self,
        ndim: int,
        kernel_size: Any,
        stride: Any,
        padding: Any,
        dilation: Any,
        subm: bool,
        indice_key: Any,
        algo: Any,
        record_voxel_count: bool,
        name: str | None,
    ) -> None:
        super().__init__(name)
        self.ndim = attributes.integer("ndim", ndim, min(DIMENSIONS), max(DIMENSIONS))
        self.kernel_size = per_axis("kernel_size", kernel_size, ndim, 1)
        self.stride = per_axis("stride", stride, ndim, 1)
        self.padding = per_axis("padding", padding, ndim, 0)
        self.dilation = per_axis("dilation", dilation, ndim, 1)
        self.subm, self.indice_key, self.algo, self.record_voxel_count = subm, indice_key, algo, record_voxel_count
        if subm:
            self._check_submanifold()
        else:
            self.register_buffer(VOXEL_COUNT, torch.zeros(1, dtype=torch.int32) if record_voxel_count else None)

    def _check_submanifold(self) -> None:
        if max(self.stride) > 1:
            raise InvalidArgumentError(
                f"{type(self).__name__} keeps the input's sites, so stride must be 1; got {self.stride}"
            )
        self.padding = list(self._windows().paddings)

    def get_max_num_voxels(self) -> torch.Tensor | None:
        """Return the most output sites that a call has made, if the layer has `record_voxel_count`."""
        return self._buffers.get(VOXEL_COUNT)

    def _adapt_checkpoint(self, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
        self._default_voxel_count(state_dict, prefix)

    def _default_voxel_count(self, state_dict: dict[str, Any], prefix: str) -> None:
        """Let a checkpoint load that comes from a model which did not count its voxels."""
        if (count := self.get_max_num_voxels()) is not None:
            state_dict.setdefault(prefix + VOXEL_COUNT, torch.zeros_like(count))

    def _windows(self) -> Windows:
        if self.subm:
            return Windows.submanifold(tuple(self.kernel_size), tuple(self.dilation))
        return Windows(tuple(self.kernel_size), tuple(self.stride), tuple(self.padding), tuple(self.dilation))

    def _check_input(self, input: SparseConvTensor) -> None:
        require_sparse("a sparse layer's input", input)
        if len(input.spatial_shape) != self.ndim:
            raise InvalidArgumentError(
                f"{type(self).__name__} needs a spatial_shape of {self.ndim} axes, got {input.spatial_shape}"
            )

    def _repeats(self, sites: FrozenIndex, grid: Grid) -> Repeats | None:
        """Refuse repeated sites. A subclass accepts them by returning their groups."""
        require_distinct(sites, grid)
        return None

    def _steps_after(self, input: SparseConvTensor, step: Step) -> dict[Any, Any]:
        """Return the output's `indice_dict`."""
        if self.subm:
            return input.indice_dict
        return {**input.indice_dict} if self.indice_key is None else {**input.indice_dict, self.indice_key: step}

    def _output(
        self, input: SparseConvTensor, features: torch.Tensor, step: Step, had_repeats: bool
    ) -> SparseConvTensor:
        assert step.out_sites is not None
        sites = input._sites.copy(step.sites, not had_repeats) if self.subm else Sites.distinct(step.out_sites)
        if (count := self._buffers.get(VOXEL_COUNT)) is not None:
            count.clamp_(min=features.shape[0])
        return input._with(features, sites, step.windows.out_grid(step.grid)[1:], self._steps_after(input, step))

    def extra_repr(self) -> str:
        return f"kernel_size={self.kernel_size}, stride={self.stride}, padding={self.padding}, dilation={self.dilation}"
