"""The graph gradients that are not plain reductions."""

from typing import Any

from phikernels_cpu.loops.segments import LOOKAHEAD
from phikernels_cpu.loops.sums import RUN, add_run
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
    load_repeated,
    prefetch,
    store,
    total,
    where,
)


@inlined
def _winnings(own: Any, out: Array, out_grad: Array, at: int, weights: Array | None, edge: int, columns: Any) -> Any:
    """Return the gradient at `at` in the columns where an edge's message equals the result, and 0 in the others."""
    message, grad = own, load(out_grad, at, columns)
    if weights is not None:
        weight = load_repeated(weights, edge, columns)
        message, grad = as_stored(own * weight, out), grad * weight
    return where(message == load(out, at, columns), grad, filled(0, columns))


@Loop
def gather_wins(
    x: Array,
    out: Array,
    out_grad: Array,
    x_grad: Array,
    offsets: Array,
    targets: Array,
    weights: Array | None,
    edges: Array | None,
    heads: int,
    head_width: int,
    strip: Strip,
    first: int,
    last: int,
) -> None:
    """Give each source the gradients of the destinations whose MIN or MAX its message equals."""
    width = heads * head_width
    for source in range(first, last):
        start, stop = offsets[source], offsets[source + 1]
        for head in range(heads):
            for offset in range(0, head_width, lanes_of(strip)):
                columns, column = leading(strip, head_width - offset), head * head_width + offset
                own = load(x, source * width + column, columns)
                result = subtotal = filled(0, columns)
                for run in range(start, stop, RUN):
                    for at in range(run, min(run + RUN, stop)):
                        prefetch(out, targets[at + LOOKAHEAD // 2] * width + column, columns)
                        prefetch(out_grad, targets[at + LOOKAHEAD // 2] * width + column, columns)
                        edge = head if edges is None else edges[at] * heads + head
                        subtotal += _winnings(own, out, out_grad, targets[at] * width + column, weights, edge, columns)
                    result, subtotal = add_run(result, subtotal, columns)
                store(x_grad, source * width + column, result, columns)


@Loop
def scatter_wins(
    x: Array,
    out: Array,
    out_grad: Array,
    sums: Array,
    sources: Array,
    targets: Array,
    weights: Array | None,
    edges: int,
    heads: int,
    head_width: int,
    strip: Strip,
) -> None:
    """Add to `sums` what `gather_wins` computes, taking the edges as they come."""
    width = heads * head_width
    for edge in range(edges):
        for head in range(heads):
            for offset in range(0, head_width, lanes_of(strip)):
                columns, column = leading(strip, head_width - offset), head * head_width + offset
                source, target = sources[edge] * width + column, targets[edge] * width + column
                won = _winnings(load(x, source, columns), out, out_grad, target, weights, edge * heads + head, columns)
                store(sums, source, load(sums, source, columns) + won, columns)


@Loop
def weight_gradients(
    x: Array,
    weights: Array,
    out: Array | None,
    out_grad: Array,
    weight_grad: Array,
    sources: Array,
    targets: Array,
    divisors: Array | None,
    heads: int,
    head_width: int,
    strip: Strip,
    first: int,
    last: int,
) -> None:
    """Multiply each edge's source by its destination's gradient, head by head; with `out`, only where it wins."""
    width, one, run_width = heads * head_width, first_column(strip), RUN * lanes_of(strip)
    zero = filled(0, one)
    for edge in range(first, last):
        source, target, ahead = sources[edge], targets[edge], min(edge + LOOKAHEAD // 2, last - 1)
        for head in range(heads):
            products = subtotal = zero
            for run in range(0, head_width, run_width):
                for offset in range(run, min(run + run_width, head_width), lanes_of(strip)):
                    columns, column = leading(strip, head_width - offset), head * head_width + offset
                    prefetch(x, sources[ahead] * width + column, columns)
                    prefetch(out_grad, targets[ahead] * width + column, columns)
                    own = load(x, source * width + column, columns)
                    product = own * load(out_grad, target * width + column, columns)
                    if out is not None:
                        message = as_stored(own * load_repeated(weights, edge * heads + head, columns), out)
                        product = where(message == load(out, target * width + column, columns), product, zero)
                    subtotal += product
                products, subtotal = add_run(products, subtotal, one)
            result = total(products)
            if divisors is not None:
                result = result / filled(max(divisors[target], 1), one)
            store(weight_grad, edge * heads + head, result, one)
