"""Sparse convolution and pooling."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from phikernels.core.geometry import Geometry
from phikernels.torch.memory.operands import Sparse
from phikernels.torch.memory.per_trace import per_trace
from phikernels.torch.plain.forms import register_plain_form
from phikernels.torch.plain.indexing import (
    after_zero_row,
    checked,
    checked_equal,
    in_range,
    positions_of,
    take,
    widened,
)
from phikernels.torch.plain.segments import reduce_rows
from phikernels.torch.plain.windows import Pairs, geometry_of, slide, submanifold_readings

# More taps in one product make a smaller graph and fewer passes over the output, but multiply more zeros.
TAPS_PER_PRODUCT = 3

Windowed = tuple[Sparse, Callable[[], Tensor]]


class Product(NamedTuple):
    """The work of a few consecutive taps. Row 0 of the input and of the product is zeros, and stands for no pair."""

    # The input rows that each row of the product reads, one for each tap.
    reads: Tensor
    # The row of the product that each output adds. Gathering it, unlike scattering, needs no atomic sums.
    adds: Tensor


def _by_product(by_tap: Tensor) -> Tensor:
    """Give `[taps, ...]` a first axis for the products, with zeros for any taps that the last one lacks."""
    volume, *others = by_tap.shape
    if missing := -int(volume) % TAPS_PER_PRODUCT:
        by_tap = torch.cat([by_tap, by_tap.new_zeros((missing, *others))])
    return by_tap.reshape((int(volume) + missing) // TAPS_PER_PRODUCT, TAPS_PER_PRODUCT, -1)


def _products(readings: Tensor) -> list[Product]:
    readings = _by_product(readings)
    count = int(readings.shape[0])
    is_needed = readings[:, 0] > 0
    for tap in range(1, TAPS_PER_PRODUCT):
        is_needed = is_needed | (readings[:, tap] > 0)
    needed = is_needed.long()
    adds, is_needed = needed.cumsum(1) * needed, torch.cat([is_needed.new_ones((count, 1)), is_needed], 1)
    reads = torch.cat([readings.new_zeros((count, 1, TAPS_PER_PRODUCT)), readings.transpose(1, 2)], 1)
    return [Product(torch.embedding(reads[at], positions_of(is_needed[at])), adds[at]) for at in range(count)]


def _convolve(rows: Tensor, kernel: Tensor, products: list[Product], groups: int) -> Tensor:
    channels, outputs = map(int, kernel.shape[3:])
    if not channels * outputs:
        return rows.new_zeros((products[0].adds.shape[0], outputs))
    padded, width, total = after_zero_row(widened(rows)), TAPS_PER_PRODUCT * channels, None
    weights = _by_product(widened(kernel).flatten(0, 2)).reshape(-1, width, outputs)
    for at, (reads, adds) in enumerate(products):
        read = torch.embedding(padded, reads)
        if groups == 1:
            product = read.reshape(-1, width) @ weights[at]
        else:
            left = read.reshape(-1, TAPS_PER_PRODUCT, groups, channels).permute(2, 0, 1, 3).reshape(groups, -1, width)
            right = weights[at].reshape(width, groups, -1).transpose(0, 1)
            product = (left @ right).transpose(0, 1).reshape(-1, outputs)
        total = torch.embedding(product, adds) if total is None else total + torch.embedding(product, adds)
    assert total is not None
    return total.to(rows.dtype)


@per_trace
def _forward_products(sites: Tensor, geometry: Geometry) -> list[Product]:
    if geometry.subm:
        return _products(submanifold_readings(sites, geometry))
    out_sites, pairs = slide(sites, geometry)
    return _products(pairs.readings(geometry.volume, out_sites.shape[1]))


@register_plain_form("sparse_conv3d")
def sparse_conv3d(x: Any, kernel: Tensor, *, groups: int, **window: Any) -> Windowed:
    geometry = geometry_of(x.shape[:4], kernel.shape[:3], **window)
    values = _convolve(x.values, kernel, _forward_products(x.indices, geometry), groups)
    sites = x.indices if geometry.subm else slide(x.indices, geometry)[0]
    return Sparse(sites, values, (*geometry.out_grid, values.shape[1])), lambda: slide(x.indices, geometry)[1].table()


@register_plain_form("sparse_conv3d_fused")
def sparse_conv3d_fused(
    x: Any, kernel: Tensor, bias: Tensor, residual: Tensor | None, *, relu: bool, **attrs: Any
) -> Sparse:
    out, _ = sparse_conv3d(x._replace(values=widened(x.values)), kernel, **attrs)
    values = out.values + bias if residual is None else out.values + bias + residual
    return out._replace(values=(values.relu() if relu else values).to(x.values.dtype))


@register_plain_form("sparse_conv3d_inverse")
def sparse_conv3d_inverse(x: Any, kernel: Tensor, target: Any, *, groups: int, **window: Any) -> Tensor:
    geometry = geometry_of(target.shape[:4], kernel.shape[:3], **window)
    sites, pairs = slide(target.indices, geometry)
    readings = pairs.reversed().readings(geometry.volume, target.indices.shape[1])
    readings = checked_equal(readings, x.indices, sites, "x does not have the sites that the convolution made")
    return _convolve(x.values, kernel, _products(readings), groups)


@register_plain_form("window_pairs")
def window_pairs(x: Any, **window: Any) -> tuple[Sparse, Tensor]:
    geometry = geometry_of(x.shape[:-1], **window)
    sites, pairs = slide(x.indices, geometry)
    return Sparse(sites, x.values.new_zeros((sites.shape[1], 0)), (*geometry.out_grid, 0)), pairs.table()


@per_trace
def _table_products(table: Tensor, volume: int, in_size: Any, out_size: Any) -> list[Product]:
    pairs = Pairs(*[in_range(table[row], size, "table") for row, size in enumerate((volume, in_size, out_size))])
    readings = pairs.readings(volume, out_size)
    is_wrong = (readings > 0).long().sum() != table.shape[1]
    return _products(checked(readings, is_wrong, "table: an output row occurs twice under one tap"))


@register_plain_form("table_conv")
def table_conv(x: Tensor, kernel: Tensor, table: Tensor, *, out_size: Any, groups: int) -> Tensor:
    volume = int(kernel.shape[0] * kernel.shape[1] * kernel.shape[2])
    return _convolve(x, kernel, _table_products(table, volume, x.shape[0], out_size), groups)


def _pool(x: Any, pool_type: str, window: dict[str, Any]) -> Windowed:
    geometry = geometry_of(x.shape[:4], **window)
    sites, pairs = slide(x.indices, geometry)
    values = reduce_rows(take(x.values, pairs.inputs), pairs.outputs, sites.shape[1], pool_type)
    return Sparse(sites, values, (*geometry.out_grid, values.shape[1])), pairs.table


@register_plain_form("sparse_maxpool")
def sparse_maxpool(x: Any, **window: Any) -> Windowed:
    return _pool(x, "MAX", window)


@register_plain_form("sparse_avgpool")
def sparse_avgpool(x: Any, **window: Any) -> Windowed:
    return _pool(x, "MEAN", window)
