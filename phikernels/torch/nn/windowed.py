"""What convolution and pooling layers share."""

from typing import Any

import torch

from phikernels.core import attributes
from phikernels.errors import InvalidArgumentError
from phikernels.opdefs.windows import per_axis
from phikernels.torch import internals
from phikernels.torch.memory.indexes import FrozenIndex
from phikernels.torch.nn.dialects import Dialect
from phikernels.torch.nn.modules import SparseModule
from phikernels.torch.nn.sites import Placed, Sites
from phikernels.torch.nn.statistics import promise_rows
from phikernels.torch.nn.voxels import SparseConvTensor, require_sparse
from phikernels.torch.nn.windows import DIMENSIONS, Step, Windows, step_of

VOXEL_COUNT = "max_num_voxels_during_training"


class Windowed(SparseModule):
    """A layer that slides a window over a grid of `ndim` axes.

    `algo` only tunes spconv, so it is kept and not used. Rulebooks are shared by sites and geometry; an `indice_key`
    matters only to an inverse convolution.
    """

    _dialect = Dialect()
    # The named layers set these on their classes, which also serves the instances that release 0.1 stored.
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
        self.kernel_size = list(per_axis("kernel_size", kernel_size, 1, ndim))
        self.stride = list(per_axis("stride", stride, 1, ndim))
        self.padding = list(per_axis("padding", padding, 0, ndim))
        self.dilation = list(per_axis("dilation", dilation, 1, ndim))
        self.subm, self.indice_key, self.record_voxel_count = subm, indice_key, record_voxel_count
        self.algo = self._dialect.algo if algo is None else algo
        if not subm:
            self.register_buffer(VOXEL_COUNT, torch.zeros(1, dtype=torch.int32) if record_voxel_count else None)
        elif not self._dialect.is_lenient:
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

    def _check_input(self, input: SparseConvTensor, takes_any_axes: bool = False) -> None:
        require_sparse("a sparse layer's input", input)
        if len(input.spatial_shape) != self.ndim and not takes_any_axes:
            raise InvalidArgumentError(
                f"{type(self).__name__} needs a spatial_shape of {self.ndim} axes, got {input.spatial_shape}"
            )

    def _output(
        self, input: SparseConvTensor, placed: Placed, windows: Windows, features: torch.Tensor, sites: FrozenIndex
    ) -> SparseConvTensor:
        """Make the result of sliding `windows` over the `placed` sites of `input`."""
        out = placed if windows.subm else Placed(sites, windows.out_grid(placed.grid))
        if self.training and not windows.subm and internals.is_exporting():
            # The block may call a BatchNorm of its own, and an export cannot fall back on Python to ask.
            promise_rows(features.shape[0])
        steps = {**input.indice_dict}
        if self.indice_key is not None:
            self._record(steps, Step(placed.sites, placed.grid, windows, out.sites, placed.repeats is not None))
        if (count := self._buffers.get(VOXEL_COUNT)) is not None:
            count.clamp_(min=features.shape[0])
        return input._with(features, Sites(out.sites, None, out), out.grid, steps)

    def _record(self, steps: dict[Any, Any], step: Step) -> None:
        """Note the step under the layer's key. A submanifold layer leaves an entry that an inverse layer may need."""
        entry, windows = steps.get(self.indice_key), step.windows
        earlier = None if entry is None else step_of(entry)
        if earlier is not None and (
            earlier.windows.kernel_size != windows.kernel_size or earlier.windows.dilations != windows.dilations
        ):
            raise InvalidArgumentError(
                f"indice_key {self.indice_key!r} is shared by layers of two kernel shapes: kernel_size "
                f"{list(earlier.windows.kernel_size)} with dilation {list(earlier.windows.dilations)}, and then "
                f"{self.kernel_size} with {self.dilation}. Give each shape its own key. spconv 1 gave the second layer "
                "the first one's windows, so a model that it trained needs `import spconv` under phikernels.compat."
            )
        if entry is None or not windows.subm or (earlier is not None and earlier.windows.subm):
            wrap = self._dialect.entry
            steps[self.indice_key] = step if wrap is None else wrap(step, self.algo)

    def extra_repr(self) -> str:
        return f"kernel_size={self.kernel_size}, stride={self.stride}, padding={self.padding}, dilation={self.dilation}"
