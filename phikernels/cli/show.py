"""`phikernels show`."""

import inspect
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import click

import phikernels as phi
from phikernels.cli.catalogue import dtype_names, grouped, key_record, notes_on, signature_of, why_unavailable
from phikernels.cli.output import Cell, print_json, print_table, say
from phikernels.registry import discovery
from phikernels.registry.entries import qualified_name
from phikernels.registry.links import link_of
from phikernels.registry.schema import REQUIRED, Op


@click.command()
@click.argument("name", metavar="OP")
@click.option("--json", "as_json", is_flag=True, help="Print the same facts as one object.")
def command(name: str, as_json: bool) -> None:
    """Describe an op and its kernels.

    Shows the signature, the docstring, the gradient op, which outputs are differentiable, the dtypes that each backend
    and variant takes, and where each kernel is.
    """
    op = discovery.find_op(name)
    kernels = phi.kernels(op.name)
    if as_json:
        print_json(_record(op, kernels))
        return
    say((signature_of(op), "bold"), "\n")
    if docstring := inspect.getdoc(op.body):
        say(docstring, "\n")
    for label, fact in _facts(op):
        if fact:
            say((f"{label}: ", "bold"), fact)
    say()
    if kernels:
        _print_support(kernels)
        say()
        sources = grouped(kernels, lambda kernel: (kernel.label, kernel.function))
        rows = [(label, qualified_name(function), _location(function)) for label, function in sources]
        print_table(["backend", "kernel", "source"], rows)
    else:
        say("No backend has a kernel for it.")


def _differentiable(op: Op) -> tuple[str, ...]:
    try:
        return link_of(op).differentiable if op.grad else ()
    except phi.PhiError as error:
        warnings.warn(f"the gradient op of {op.name} cannot be used: {error}", phi.PluginWarning, stacklevel=1)
        return ()


def _key_argument(op: Op) -> str:
    return (*op.inputs, *op.outputs)[op.key_position]


def _facts(op: Op) -> Iterator[tuple[str, str]]:
    differentiable, annotations = _differentiable(op), op.annotations
    yield "Gradient op", op.grad or "none"
    yield "Differentiable outputs", ", ".join(differentiable) or "none"
    yield "Detached outputs", ", ".join(name for name in op.outputs if name not in differentiable)
    yield "Key argument", _key_argument(op)
    yield "Lists", ", ".join(sorted(annotations.list_inputs | annotations.list_outputs))
    yield "Written in place", ", ".join(op.mutates)
    yield "Views", ", ".join(f"{output} of {source}" for output, source in op.views.items())
    yield (
        "Tolerance",
        ", ".join(f"{value:g} for {'all dtypes' if dtype is None else dtype}" for dtype, value in op.tolerance.items()),
    )
    yield "Random", "yes" * op.random


def _record(op: Op, kernels: list[phi.Kernel]) -> dict[str, Any]:
    differentiable, annotations = _differentiable(op), op.annotations
    return {
        "op": op.name,
        "signature": signature_of(op),
        "doc": inspect.getdoc(op.body),
        "inputs": op.inputs,
        "attrs": {name: None if value is REQUIRED else repr(value) for name, value in op.defaults.items()},
        "outputs": op.outputs,
        "grad": op.grad,
        "differentiable": differentiable,
        "key": _key_argument(op),
        "lists": sorted(annotations.list_inputs | annotations.list_outputs),
        "mutates": op.mutates,
        "views": op.views,
        "tolerance": {"all" if dtype is None else dtype.name: value for dtype, value in op.tolerance.items()},
        "random": op.random,
        "kernels": [
            key_record(kernel.key, kernel.variant)
            | {"priority": kernel.priority, "available": not why_unavailable(kernel.key.backend)}
            | {"deterministic": kernel.deterministic}
            | {"function": qualified_name(kernel.function), "source": _location(kernel.function)}
            for kernel in kernels
        ],
    }


def _print_support(kernels: list[phi.Kernel]) -> None:
    dtypes, rows = dtype_names(kernels), []
    groups = grouped(kernels, lambda k: (k.label, k.key.layout, k.priority, k.deterministic))
    for (label, layout, priority, _), group in groups.items():
        taken = dtype_names(group)
        marks: list[Cell] = [("yes", "green") if dtype in taken else ("-", "dim") for dtype in dtypes]
        notes = [f"priority {priority}"] * bool(priority) + notes_on(group[0])
        rows.append([label, str(layout), *marks, (", ".join(notes), "dim")])
    print_table(["backend", "layout", *dtypes, ""], rows)


def _location(function: Callable[..., Any]) -> str:
    """Return `file:line`, or nothing for a kernel that is some other callable than a Python function."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else ""
