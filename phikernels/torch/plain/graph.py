"""Message passing, and the product with a sparse matrix. Unlike the kernels, these hold a message for every edge."""

from typing import Any

from torch import Tensor

from phikernels.torch.plain.forms import register_plain_form
from phikernels.torch.plain.indexing import as_column, counts_of, in_range, scattered, take, widened
from phikernels.torch.plain.segments import reduce_rows


def _receive(messages: Tensor, dst_index: Tensor, size: Any, pool_type: str) -> tuple[Tensor, Tensor]:
    ids = in_range(dst_index, size, "dst_index")
    return reduce_rows(messages, ids, size, pool_type), counts_of(ids, size).int()


@register_plain_form("graph_send_recv")
def graph_send_recv(
    x: Tensor, src_index: Tensor, dst_index: Tensor, *, pool_type: str, out_size: Any
) -> tuple[Tensor, Tensor]:
    return _receive(take(x, in_range(src_index, x.shape[0], "src_index")), dst_index, out_size, pool_type)


@register_plain_form("graph_send_ue_recv")
def graph_send_ue_recv(
    x: Tensor, weight: Tensor, src_index: Tensor, dst_index: Tensor, *, message_op: str, **attrs: Any
) -> tuple[Tensor, Tensor]:
    rows = widened(take(x, in_range(src_index, x.shape[0], "src_index")))
    weight = widened(weight).reshape((*weight.shape, *[1] * x.ndim)[: x.ndim])
    messages = rows * weight if message_op == "MUL" else rows + weight
    out, counts = _receive(messages, dst_index, attrs["out_size"], attrs["pool_type"])
    return out.to(x.dtype), counts


@register_plain_form("sparse_matmul")
def sparse_matmul(x: Any, y: Tensor) -> Tensor:
    rows, columns = (in_range(x.indices[axis], x.shape[axis], "an entry of x") for axis in (0, 1))
    return scattered(widened(take(y, columns)) * as_column(widened(x.values), y), rows, x.shape[0]).to(y.dtype)
