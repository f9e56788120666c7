"""Lines and tables for standard output. Nothing is cut or re-wrapped, so a name can always be copied or grepped."""

import json
from collections.abc import Collection, Iterable, Sequence
from typing import Any, TypeAlias

import click
from rich.console import Console
from rich.text import Text

# Text, or text and its style. It is never read as markup.
Cell: TypeAlias = str | tuple[str, str]


def say(*pieces: Cell | Text) -> None:
    """One line, which is styled only on a terminal."""
    Console(soft_wrap=True).print(Text.assemble(*pieces))


def print_json(value: Any) -> None:
    click.echo(json.dumps(value, indent=2))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[Cell]], right: Collection[str] = ()) -> None:
    """Columns as wide as their widest cell. Those whose headings are in `right` are aligned right."""
    lines = [[Text(heading, "bold") for heading in headings], *([Text.assemble(cell) for cell in row] for row in rows)]
    for heading, column in zip(headings, zip(*lines, strict=True), strict=True):
        width = max(cell.cell_len for cell in column)
        for cell in column:
            cell.align("right" if heading in right else "left", width)
    joined = [Text("  ").join(line) for line in lines]
    for line in joined:
        line.rstrip()
    say(Text("\n").join(joined))
