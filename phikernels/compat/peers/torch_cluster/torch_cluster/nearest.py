"""Each point's one nearest neighbour."""

import re

import torch
from torch import Tensor

from phikernels.errors import InvalidArgumentError, OutOfRangeError

from ._arguments import as_alike_points, both_batches

# The op calls the queries y, and `nearest` calls them x.
NAMES = {"nearest_pairs": "nearest", "x": "y", "y": "x", "x_batch": "batch_y", "y_batch": "batch_x"}


def _search(x: Tensor, y: Tensor, batch_x: Tensor | None, batch_y: Tensor | None) -> Tensor:
    pairs: Tensor = torch.ops.phikernels.nearest_pairs(y, x, batch_y, batch_x, k=1)
    return pairs[1]


@torch.jit.unused
def _search_with_own_names(x: Tensor, y: Tensor, batch_x: Tensor | None, batch_y: Tensor | None) -> Tensor:
    try:
        return _search(x, y, batch_x, batch_y)
    except (InvalidArgumentError, OutOfRangeError) as error:
        raise type(error)(re.sub(r"\w+", lambda word: NAMES.get(word[0], word[0]), str(error))) from None


def nearest(x: Tensor, y: Tensor, batch_x: Tensor | None = None, batch_y: Tensor | None = None) -> Tensor:
    """Return, for each point of `x`, the row of the nearest point of `y` in the same sample."""
    x, y = as_alike_points(x, y)
    batch_x, batch_y = both_batches(x, y, batch_x, batch_y, None)
    if torch.jit.is_scripting() or torch.compiler.is_compiling():  # type: ignore[attr-defined]
        # A graph cannot branch on the size of the result, but this fails if that is wrong.
        return _search(x, y, batch_x, batch_y).view(x.size(0))
    rows = _search_with_own_names(x, y, batch_x, batch_y)
    if rows.size(0) != x.size(0):
        raise ValueError("nearest: y has no points in a sample in which x has some; compare batch_x with batch_y")
    return rows
