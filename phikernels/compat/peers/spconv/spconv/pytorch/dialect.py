"""Where spconv's layers and tensors differ from those of `phikernels.torch.nn`."""

from typing import Any

from phikernels.torch.nn import ConvAlgo
from phikernels.torch.nn.dialects import Dialect

from .indice_data import LayerData

SPCONV = Dialect(is_lenient=True, dilates_grid=False, algo=ConvAlgo.Native, entry=LayerData)


def counterpart(layer: type, base: type) -> Any:
    """Make the subclass of `base` that has the name and the constructor of `layer`."""
    names = "__init__", "__doc__", "ndim", "subm", "transposed", "inverse"
    members = {name: getattr(layer, name) for name in names if hasattr(layer, name)}
    return type(layer.__name__, (base,), {**members, "__module__": base.__module__})
