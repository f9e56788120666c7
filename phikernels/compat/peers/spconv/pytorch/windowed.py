"""Where spconv's convolution and pooling layers both differ from those of `phikernels.torch.nn`."""

from typing import Any

from phikernels.torch import nn
from phikernels.torch.memory.indexes import FrozenIndex
from phikernels.torch.nn import windowed
from phikernels.torch.nn.sites import Grid, Repeats, repeats_in
from phikernels.torch.nn.windows import Step

from .indice_data import LayerData


class Windowed(windowed.Windowed):
    _usual_algo = nn.ConvAlgo.Native

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.algo: Any = self.algo or self._usual_algo

    def _check_submanifold(self) -> None:
        """Keep `stride` and `padding` as they were given. Neither has an effect."""

    def _repeats(self, sites: FrozenIndex, grid: Grid) -> Repeats | None:
        return repeats_in(sites, grid)

    def _steps_after(self, input: nn.SparseConvTensor, step: Step) -> dict[Any, Any]:
        """Leave an IndiceData, for submanifold layers too. Theirs does not replace one that an inverse layer needs."""
        earlier = input.indice_dict.get(self.indice_key)
        if self.indice_key is None or (self.subm and not getattr(earlier, "is_subm", True)):
            return {**input.indice_dict}
        return {**input.indice_dict, self.indice_key: LayerData(step, self.algo)}
