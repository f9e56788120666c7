"""Sparse convolution and pooling by way of dense arrays, with no rulebook."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view


def windows(dense, sizes, paddings, dilations, strides, fill):
    """`[N, OD, OH, OW, C, kd, kh, kw]` from `[N, D, H, W, C]`."""
    padded = np.pad(dense, [(0, 0), *((pad, pad) for pad in paddings), (0, 0)], constant_values=fill)
    spans = [gap * (size - 1) + 1 for size, gap in zip(sizes, dilations, strict=True)]
    every = [slice(None, None, step) for step in (1, *strides, 1, *dilations)]
    return sliding_window_view(padded, spans, axis=(1, 2, 3))[tuple(every)]


def densified(x, fill=0.0):
    dense = np.full(x.shape, fill)
    dense[tuple(x.indices.numpy())] = x.data
    return dense


def reached_sites(x, sizes, **window):
    """The sorted output sites whose window holds a stored site."""
    occupied = densified(x.with_values(np.ones((len(x.data), 1))))
    return np.argwhere(windows(occupied, sizes, **window, fill=0).any(axis=(4, 5, 6, 7))).T


def ungrouped(kernel, groups):
    """The block-diagonal kernel that does the same with one group."""
    inward, outward = kernel.shape[3], kernel.shape[4] // groups
    full = np.zeros((*kernel.shape[:3], inward * groups, outward * groups))
    for group in range(groups):
        columns = slice(group * outward, (group + 1) * outward)
        full[..., group * inward : (group + 1) * inward, columns] = kernel[..., columns]
    return full


def convolve(x, kernel, **window):
    return np.einsum("nzyxcdhw,dhwco->nzyxo", windows(densified(x), kernel.shape[:3], **window, fill=0), kernel)


def convolve_transposed(x, kernel, grid, paddings, dilations, strides):
    """Every site of `x` stamps the kernel on a padded `grid`."""
    out = np.zeros((grid[0], *(np.array(grid[1:]) + 2 * np.array(paddings)), kernel.shape[4]))
    for (batch, *site), row in zip(x.indices.numpy().T, x.data, strict=True):
        for tap in np.ndindex(kernel.shape[:3]):
            out[batch, *(np.multiply(site, strides) + np.multiply(tap, dilations))] += row @ kernel[tap]
    return out[:, *(slice(pad, pad + extent) for pad, extent in zip(paddings, grid[1:], strict=True))]


def maxpool(x, sizes, **window):
    return windows(densified(x, -np.inf), sizes, **window, fill=-np.inf).max(axis=(5, 6, 7))
