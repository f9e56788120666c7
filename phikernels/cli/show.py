"""`phikernels show`."""

import inspect
from collections.abc import Callable
from typing import Any

import click

import phikernels as phi
from phikernels.cli.catalogue import dtype_names, grouped, signature_of, why_unavailable
from phikernels.cli.output import Cell, print_table, say
from phikernels.registry import discovery
from phikernels.registry.entries import qualified_name


@click.command()
@click.argument("name", metavar="OP")
def command(name: str) -> None:
    """Describe an op and its kernels.

    Shows the signature, the docstring, the gradient op, the dtypes that each backend takes, and where each kernel is.
    """
    op = discovery.find_op(name)
    say((signature_of(op), "bold"), "\n")
    if docstring := inspect.getdoc(op.body):
        say(docstring, "\n")
    say(("Gradient op: ", "bold"), op.grad or "none")
    say(("Key argument: ", "bold"), op.inputs[op.key_position], "\n")
    if kernels := phi.kernels(op.name):
        _print_support(kernels)
        say()
        sources = grouped(kernels, lambda kernel: (kernel.key.backend, kernel.function))
        rows = [(backend, qualified_name(function), _location(function)) for backend, function in sources]
        print_table(["backend", "kernel", "source"], rows)
    else:
        say("No backend has a kernel for it.")


def _print_support(kernels: list[phi.Kernel]) -> None:
    dtypes, rows = dtype_names(kernels), []
    for (backend, layout), group in grouped(kernels, lambda kernel: kernel.key[1:3]).items():
        taken = dtype_names(group)
        marks: list[Cell] = [("yes", "green") if dtype in taken else ("-", "dim") for dtype in dtypes]
        rows.append([backend, str(layout), *marks, ("unavailable" if why_unavailable(backend) else "", "dim")])
    print_table(["backend", "layout", *dtypes, ""], rows)


def _location(function: Callable[..., Any]) -> str:
    """Empty for a kernel that is some other callable than a Python function."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else ""
