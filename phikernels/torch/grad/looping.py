"""Serves `is_grads_batched` for a call with lists or structured operands, over which torch's own loop cannot go."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from phikernels.torch import internals
from phikernels.torch.memory.operands import Operand, leaves_of, map_leaves


def _is_batched(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor) and internals.is_batched_gradient(leaf)


def over_batch(run: Callable[[Sequence[Operand]], list[Operand]], operands: Sequence[Operand]) -> list[Operand]:
    """Call `run` on each sample of the first batched leaf's outermost batch, and batch the floats that it returns."""
    batched = next(filter(_is_batched, leaves_of(operands)))
    # At a level that it does not have, a tensor is expanded to the size that is asked for.
    level, size = next(
        (at, size) for at in itertools.count(1) if (size := len(internals.show_batch(batched, at, 0, 0)))
    )

    def sample(number: int) -> list[Operand]:
        return map_leaves(
            lambda leaf: internals.show_batch(leaf, level, size, 0)[number] if _is_batched(leaf) else leaf, operands
        )

    results = [run(sample(number)) for number in range(size)]
    by_leaf = zip(*map(leaves_of, results), strict=True)

    def joined(first: Any) -> Any:
        leaves = next(by_leaf)
        is_value = isinstance(first, torch.Tensor) and first.is_floating_point()
        return internals.hide_batch(torch.stack(leaves), 0, level) if is_value else first

    return map_leaves(joined, results[0])
