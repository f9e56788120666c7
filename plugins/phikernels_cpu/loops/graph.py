"""The gradient of the weights of a graph's edges.

`saved` has `x`, the weights, the result's gradient, and each edge's source and destination. `out` is the result of a
MIN or MAX, `ties` is from `add_tallies` with the same strip, and `divisors` has the counts of a MEAN.
"""

from typing import Any

from phikernels_cpu.loops.segments import LOOKAHEAD
from phikernels_cpu.loops.sums import RUN, add_run
from phikernels_cpu.loops.ties import shared
from phikernels_cpu.loops.weighting import weighted
from phikernels_cpu.runtime.arrays import Array
from phikernels_cpu.simd.compiler import Loop, inlined
from phikernels_cpu.simd.kinds import Strip
from phikernels_cpu.simd.vectors import (
    as_stored,
    filled,
    first_column,
    lanes_of,
    leading,
    load,
    prefetch,
    store,
    total,
    where,
)


@inlined
def _terms(saved: Any, out: Array | None, ties: Any, spot: Any, heads: int, head_width: int, strip: Strip) -> Any:
    """Return what one strip of one head of an edge's message adds to the gradient of its weights."""
    (x, weights, out_grad, sources, targets), (edge, ahead, head, offset) = saved, spot
    width, lanes = heads * head_width, lanes_of(strip)
    columns, column, target = leading(strip, head_width - offset), head * head_width + offset, targets[edge]
    prefetch(x, sources[ahead] * width + column, columns)
    prefetch(out_grad, targets[ahead] * width + column, columns)
    own, grad = load(x, sources[edge] * width + column, columns), load(out_grad, target * width + column, columns)
    part = (target * heads + head) * ((head_width + lanes - 1) // lanes) + offset // lanes
    grad = shared(grad, ties, part, strip)
    terms = grad if weights.adds else own * grad
    if out is not None:
        message = as_stored(weighted(own, weights, edge, head, offset, columns), out)
        terms = where(message == load(out, target * width + column, columns), terms, filled(0, columns))
    return terms


@Loop
def head_gradients(
    saved: Any,
    out: Array | None,
    ties: Any,
    divisors: Array | None,
    weight_grad: Array,
    heads: int,
    head_width: int,
    strip: Strip,
    first: int,
    last: int,
) -> None:
    """Add up the columns of each head, which share a weight."""
    one, run_width, targets = first_column(strip), RUN * lanes_of(strip), saved[4]
    for edge in range(first, last):
        ahead = min(edge + LOOKAHEAD // 2, last - 1)
        for head in range(heads):
            products = subtotal = filled(0, one)
            for run in range(0, head_width, run_width):
                for offset in range(run, min(run + run_width, head_width), lanes_of(strip)):
                    subtotal += _terms(saved, out, ties, (edge, ahead, head, offset), heads, head_width, strip)
                products, subtotal = add_run(products, subtotal, one)
            result = total(products)
            if divisors is not None:
                result = result / filled(max(divisors[targets[edge]], 1), one)
            store(weight_grad, edge * heads + head, result, one)


@Loop
def column_gradients(
    saved: Any,
    out: Array | None,
    ties: Any,
    divisors: Array | None,
    weight_grad: Array,
    heads: int,
    head_width: int,
    strip: Strip,
    first: int,
    last: int,
) -> None:
    """Add up the heads, which share the weight of each column."""
    targets = saved[4]
    for edge in range(first, last):
        ahead = min(edge + LOOKAHEAD // 2, last - 1)
        for offset in range(0, head_width, lanes_of(strip)):
            columns = leading(strip, head_width - offset)
            result = subtotal = filled(0, columns)
            for run in range(0, heads, RUN):
                for head in range(run, min(run + RUN, heads)):
                    subtotal += _terms(saved, out, ties, (edge, ahead, head, offset), heads, head_width, strip)
                result, subtotal = add_run(result, subtotal, columns)
            if divisors is not None:
                result = result / filled(max(divisors[targets[edge]], 1), columns)
            store(weight_grad, edge * head_width + offset, result, columns)
