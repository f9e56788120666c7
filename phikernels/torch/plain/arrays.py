"""The ops that torch has too."""

from typing import Any

import torch
from torch import Tensor

from phikernels.torch.memory.crossing import torch_dtype
from phikernels.torch.memory.devices import device_at
from phikernels.torch.memory.operands import Ragged, Sparse
from phikernels.torch.plain.forms import register_plain_form
from phikernels.torch.plain.indexing import checked_equal, numbers, take


@register_plain_form("relu")
def relu(x: Any) -> Tensor:
    values: Tensor = x if isinstance(x, Tensor) else x.values
    return values.relu()


@register_plain_form("add_")
@register_plain_form("add")
def add(x: Any, y: Any) -> Tensor:
    if not isinstance(x, (Sparse, Ragged)):
        return torch.add(x, y)
    rows = numbers(x.values.shape[0], x.values)
    parts: Any = [(x.indices, y.indices)] if isinstance(x, Sparse) else zip(x.offsets, y.offsets, strict=True)  # type: ignore[arg-type]
    for own, other in parts:
        rows = checked_equal(rows, own, other, "x and y must have the same sites or offsets")
    return x.values + take(y.values, rows)


@register_plain_form("concat")
def concat(xs: list[Tensor], *, axis: int) -> Tensor:
    return torch.cat(xs, axis)


@register_plain_form("split")
def split(x: Tensor, *, sections: Any, axis: int) -> list[Tensor]:
    length = x.shape[axis]
    if isinstance(sections, int):
        sizes = [length // sections] * sections
    else:
        sizes = [length - sum(sections) - 1 if size == -1 else size for size in sections]
    return [part.clone() for part in x.split(sizes, axis)]


@register_plain_form("full")
def full(*, shape: Any, value: Any, dtype: Any, place: Any) -> Tensor:
    return torch.full(shape, value, dtype=torch_dtype(dtype), device=device_at(place))
