"""Lines, tables and progress bars. Nothing is cut or re-wrapped, so a name can always be copied or grepped."""

import contextlib
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, TypeAlias, TypeVar

import click
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.table import Table
from rich.text import Text

T = TypeVar("T")

# Text, or text and its style. It is never read as markup.
Cell: TypeAlias = str | tuple[str, str]

# Wider than any table, so that Rich never narrows a column.
UNLIMITED = 10**6
# A terminal would act on these, and not show them.
CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str, keep: str = "\n") -> str:
    """Write out each control character as an escape, except for those in `keep`."""
    return CONTROLS.sub(lambda found: found[0] if found[0] in keep else ascii(found[0])[1:-1], text)


def _text(cell: Cell, keep: str) -> Text:
    content, style = (cell, "") if isinstance(cell, str) else cell
    return Text(printable(content, keep), style)


def say(*pieces: Cell | Text, err: bool = False) -> None:
    """Print one line, which is styled only on a terminal."""
    line = Text.assemble(*(piece if isinstance(piece, Text) else _text(piece, "\n\t") for piece in pieces))
    Console(soft_wrap=True, stderr=err).print(line)


def print_json(value: Any) -> None:
    click.echo(json.dumps(value, indent=2))


def print_table(
    headings: Sequence[str], rows: Iterable[Sequence[Cell]], right: Collection[str] = (), *, err: bool = False
) -> None:
    """Print columns as wide as their widest cell. Those whose headings are in `right` are aligned right."""
    table = Table(box=None, pad_edge=False, header_style="bold")
    for heading in headings:
        table.add_column(_text(heading, ""), justify="right" if heading in right else "left", no_wrap=True)
    for row in rows:
        table.add_row(*(_text(cell, "") for cell in row))
    console = Console(width=UNLIMITED)
    for segments in console.render_lines(table, pad=False):
        line = Text.assemble(*((each.text, each.style or "") for each in segments))
        line.rstrip()
        say(line, err=err)


@contextlib.contextmanager
def progress_bar(total: int, label: str) -> Iterator[Callable[[int, str], None]]:
    """Show a bar on a terminal, and give a function that sets how many items are done, and a note beside them."""
    console = Console(stderr=True)
    label_column, note_column = (
        TextColumn(each, markup=False) for each in ("{task.description}", "{task.fields[note]}")
    )
    columns = label_column, BarColumn(), MofNCompleteColumn(), note_column
    # A thread that refreshed the bar might hold a lock at the moment that a child process is forked.
    quiet = {"auto_refresh": False, "redirect_stdout": False, "redirect_stderr": False}
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal, **quiet) as bar:  # type: ignore[arg-type]
        task = bar.add_task(printable(label, ""), total=total, note="")
        yield lambda done, note: bar.update(task, completed=done, note=printable(note, ""), refresh=True)


def with_progress(items: Iterable[T], total: int, label: str) -> Iterator[T]:
    """Show a bar on a terminal. A first run compiles every kernel, which takes long enough to look like a hang."""
    with progress_bar(total, label) as show:
        for done, item in enumerate(items, 1):
            show(done, "")
            yield item


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
