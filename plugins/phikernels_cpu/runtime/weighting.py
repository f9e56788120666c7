"""The weights of a graph's edges, in the form that the loops read."""

from typing import NamedTuple

from phikernels_cpu.runtime.arrays import Array, row_width


class Weighting(NamedTuple):
    """Each edge has `per_edge` weights, and a row of values is cut into heads of equal width.

    Either each head has one weight, or, `by_column`, each column of a head has one and all heads use the same.
    The flags are plain integers, so that one compiled variant serves every case.
    """

    values: Array
    per_edge: int = 1
    by_column: int = 0
    adds: int = 0

    @classmethod
    def of(cls, x: Array, weight: Array, message_op: str, weight_axis: int) -> "Weighting":
        per_edge = row_width(weight)
        by_column = per_edge > 1 and (weight_axis > 1 or per_edge == row_width(x))
        return cls(weight, per_edge, int(by_column), int(message_op == "ADD"))


def split_heads(x: Array, weights: Weighting | None) -> tuple[int, int]:
    """Return the number of heads, and the width of each."""
    if weights is None:
        return 1, row_width(x)
    others = row_width(x) // max(weights.per_edge, 1)
    return (others, weights.per_edge) if weights.by_column else (weights.per_edge, others)
