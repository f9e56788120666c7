"""The graph gradients that are not plain reductions."""

from phikernels_cpu.loops.segments import LOOKAHEAD
from phikernels_cpu.runtime.arrays import Array
from phikernels_cpu.simd.compiler import Loop
from phikernels_cpu.simd.kinds import Strip
from phikernels_cpu.simd.vectors import (
    as_stored,
    filled,
    lanes_of,
    leading,
    load,
    load_repeated,
    prefetch,
    store,
    total,
    where,
)


@Loop
def gather_wins(
    x: Array,
    out: Array,
    out_grad: Array,
    x_grad: Array,
    offsets: Array,
    targets: Array,
    weights: Array | None,
    edges: Array,
    heads: int,
    head_width: int,
    strip: Strip,
    first: int,
    last: int,
) -> None:
    """For MIN and MAX: each source adds up the gradients of the destinations whose result its message equals."""
    width = heads * head_width
    for source in range(first, last):
        for head in range(heads):
            for offset in range(0, head_width, lanes_of(strip)):
                columns, column = leading(strip, head_width - offset), head * head_width + offset
                own, zero = load(x, source * width + column, columns), filled(0, columns)
                result = zero
                for at in range(offsets[source], offsets[source + 1]):
                    prefetch(out, targets[at + LOOKAHEAD // 2] * width + column, columns)
                    prefetch(out_grad, targets[at + LOOKAHEAD // 2] * width + column, columns)
                    target = targets[at] * width + column
                    message, grad = own, load(out_grad, target, columns)
                    if weights is not None:
                        weight = load_repeated(weights, edges[at] * heads + head, columns)
                        message, grad = as_stored(own * weight, out), grad * weight
                    result += where(message == load(out, target, columns), grad, zero)
                store(x_grad, source * width + column, result, columns)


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
    single: Strip,
    first: int,
    last: int,
) -> None:
    """For each edge and head, its source's dot product with its destination's gradient; with `out`, where it wins."""
    width, one = heads * head_width, leading(single, 1)
    for edge in range(first, last):
        source, target, ahead = sources[edge], targets[edge], min(edge + LOOKAHEAD // 2, last - 1)
        for head in range(heads):
            zero = filled(0, leading(strip, head_width))
            products = zero
            for offset in range(0, head_width, lanes_of(strip)):
                columns, column = leading(strip, head_width - offset), head * head_width + offset
                prefetch(x, sources[ahead] * width + column, columns)
                prefetch(out_grad, targets[ahead] * width + column, columns)
                own = load(x, source * width + column, columns)
                product = own * load(out_grad, target * width + column, columns)
                if out is not None:
                    message = as_stored(own * load_repeated(weights, edge * heads + head, columns), out)
                    product = where(message == load(out, target * width + column, columns), product, zero)
                products += product
            result = total(products)
            if divisors is not None:
                result = result / filled(max(divisors[target], 1), one)
            store(weight_grad, edge * heads + head, result, one)
