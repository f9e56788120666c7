"""Reads an edge list. Every row becomes an edge, or the error names its line."""

import csv
import re
from decimal import Decimal
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from phikernels import InvalidArgumentError

# A header with one of these pairs says which columns hold the edge. Without one, a row must have just two.
COLUMN_NAMES = (("id1", "id2"), ("source", "target"), ("src", "dst"), ("from", "to"))
# 12, 12.0, or 1.2e+01 as `np.savetxt` writes it. Not 12.000, which is twelve thousand in many countries.
NODE = re.compile(r"\+?\d{1,18}(\.0{1,2})?|\d(\.\d+)?e\+\d\d", re.IGNORECASE)
# A number, or what spreadsheets, R and pandas write in place of one.
VALUE = re.compile(r"[-+]?([\d.]+(e[-+]?\d+)?|inf)|#(N/A|NV|[A-Z/0]+[!?])|N/?A|nan|null|none", re.IGNORECASE)


def read_edges(path: Path) -> NDArray[np.int64]:
    """Read `[2, edges]` node numbers from a table of text, which may have a title, a header and comments."""
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeDecodeError) as error:
        raise InvalidArgumentError(f"cannot read {path} as UTF-8 text: {error}") from error
    edges: list[list[int]] = []
    columns, width = [0, 1], 2
    for number, line in enumerate(lines, 1):
        if line.partition(" ")[0] in ("#", "%") or not (cells := _cells(line)):
            continue
        if not edges and not _is_data(cells):
            if named := _named_columns(cells):
                columns, width = named, len(cells)
        elif max(columns) < len(cells) <= width and all(_is_node(cells[column]) for column in columns):
            edges.append([int(Decimal(cells[column])) for column in columns])
        else:
            raise InvalidArgumentError(f"{path}, line {number}: an edge must be two whole node numbers, got {line!r}")
    if not edges:
        raise InvalidArgumentError(f"{path} holds no edges: a row must be two whole node numbers, such as 0,17")
    return np.array(edges, np.int64).T


def _cells(line: str) -> list[str]:
    separator = next((each for each in "\t;," if each in line), " ")
    cells = [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _is_data(cells: list[str]) -> bool:
    """Tell a first row, even a damaged one, from a header or a title. A title may hold a number among its words."""
    return 2 * sum(bool(VALUE.fullmatch(cell)) for cell in cells) >= len(cells) and not _named_columns(cells)


def _named_columns(cells: list[str]) -> list[int] | None:
    names = [re.sub(r"[\W_]", "", cell.lower()) for cell in cells]
    return next(([*map(names.index, pair)] for pair in COLUMN_NAMES if set(pair) <= set(names)), None)


def _is_node(cell: str) -> bool:
    return bool(NODE.fullmatch(cell)) and Decimal(cell) < 2**63 and Decimal(cell) % 1 == 0
