"""Rewrites the generated part of docs/operators.md from the op schemas and the limits.

Run `python tools/operators_page.py` after changing either.
"""

import inspect
from collections.abc import Iterator
from pathlib import Path

import phikernels as phi
from phikernels.cli.catalogue import dtype_names, signature_of
from phikernels.core import limits
from phikernels.core.drafts import drafted
from phikernels.registry.schema import Op
from phikernels.registry.tables import registry

PAGE = Path(__file__).parents[1] / "docs" / "operators.md"
MARKER = "<!-- tools/operators_page.py writes the rest of this page. -->"

LIMITS = {
    "MAX_ROWS": "Sites, points, nodes, edges or sequence rows in one tensor; the length of `mode`'s axis",
    "MAX_EXTENT": "One axis of a sparse grid, padding included",
    "MAX_CELLS": "Cells in a sparse grid, stored or not, batch and padding included",
    "MAX_SPATIAL_AXES": "Axes of a window",
    "MAX_KERNEL_VOLUME": "Taps in a convolution or pooling window",
    "MAX_OUTPUT_ELEMENTS": "Elements in one output",
    "MAX_THREADS": "The `threads` option",
}


def render() -> str:
    written, marker, _ = PAGE.read_text(encoding="utf-8").partition(MARKER)
    return "\n\n".join([written + marker, *_limits(), *_reference()]) + "\n"


def _limits() -> Iterator[str]:
    yield "## Limits"
    yield "A call past a limit is refused with an `InvalidArgumentError` that names it."
    rows = [f"| {LIMITS[name]} | {_power(value)} |" for name, value in vars(limits).items() if name.startswith("MAX_")]
    yield "\n".join(["| What | At most |", "|---|---|", *rows])


def _power(value: int) -> str:
    powers = {2**bits - less: f"2^{bits}{' - 1' * less}" for bits in range(20, 64) for less in (0, 1)}
    return powers.get(value, f"{value:,}")


def _reference() -> Iterator[str]:
    built_in = [op for op in registry.ops.values() if op.is_built_in]
    gradients = {op.grad for op in built_in}
    forward = sorted((op for op in built_in if op.name not in gradients), key=lambda op: op.name)
    yield "## The ops"
    yield (
        "The layout and dtype are those of the first tensor. `phikernels list` shows what each backend takes.\n"
        "The last column says how often an op can be differentiated. `phikernels show` describes the gradient ops."
    )
    yield "\n".join(["| Op | Layouts | Dtypes | Derivatives |", "|---|---|---|---|", *map(_summary, forward)])
    for op in forward:
        yield f"### {op.name}"
        yield from _description(op)


def _summary(op: Op) -> str:
    kernels = phi.kernels(op.name, backend="reference") or phi.kernels(op.name, backend="composite")
    layouts = sorted({"dense" if each.key.layout is phi.Layout.ANY else str(each.key.layout) for each in kernels})
    return (
        f"| [`{op.name}`](#{op.name}) | {', '.join(layouts)} | {', '.join(dtype_names(kernels))} | {_derivatives(op)} |"
    )


def _derivatives(op: Op) -> str:
    chain = [op]
    while (name := chain[-1].grad) is not None:
        if registry.ops[name] in chain:
            return "any order"
        chain.append(registry.ops[name])
    return str(len(chain) - 1) if op.grad else "none"


def _description(op: Op) -> Iterator[str]:
    yield f"```text\n{signature_of(op)}\n```"
    yield inspect.getdoc(op.body) or ""


if __name__ == "__main__":
    with drafted(PAGE) as draft:
        draft.write_text(render(), encoding="utf-8")
