"""What the demo prints."""

import shutil
import statistics
from collections.abc import Sequence

import numpy as np

from phikernels.cli.demo.cloud import REACH, Cloud
from phikernels.cli.demo.network import CELL, Prediction
from phikernels.cli.demo.recorder import Record
from phikernels.cli.output import Cell, print_table, say

MAP_COLUMNS, MAP_ROWS = 96, 16
MAP_MARKS: list[Cell] = [" ", (".", "dim"), ("#", "cyan")]


def print_input(source: str, cloud: Cloud) -> None:
    say((source, "bold"), f": {_points(len(cloud.xyz))}")
    if cloud.not_finite:
        say((f"Left out {_points(cloud.not_finite)} with NaN or infinite coordinates.", "yellow"))
    if cloud.too_far:
        say((f"Left out {_points(cloud.too_far)} more than {REACH:,} m from the middle of the scan.", "yellow"))
    say(f"Training a sparse network to find the obstacles on a map of {CELL} m cells.")


def _points(count: int) -> str:
    return f"{count:,} {'point' if count == 1 else 'points'}"


def print_map(prediction: Prediction) -> None:
    """Draw the middle of the scan from above, with x to the right. A character is about twice as tall as it is wide."""
    columns = int(np.clip(shutil.get_terminal_size((MAP_COLUMNS, 0)).columns, MAP_ROWS, MAP_COLUMNS))
    low, high = np.quantile(prediction.cells, [0.03, 0.97], axis=1, method="nearest")
    scale = max(*((high - low) / (columns - 1, 2 * MAP_ROWS - 1)), 1.0)
    x, y = (prediction.cells - (low + high)[:, None] / 2) / scale
    where, edges = (-y / 2, x), [np.arange(size + 1) - size / 2 for size in (MAP_ROWS, columns)]
    cells = np.histogram2d(*where, edges)[0]
    obstacles = np.histogram2d(*where, edges, weights=prediction.obstacles)[0]
    marks = (cells > 0).astype(int) + (3 * obstacles > cells)
    filled = np.flatnonzero(marks.any(axis=1))
    say()
    for row in marks[filled[0] : filled[-1] + 1]:
        say(*(MAP_MARKS[mark] for mark in np.trim_zeros(row, "b")))
    say((f"The network's view from above, {columns * scale * CELL:,.0f} m across: # obstacle, . free", "dim"))


def print_ops(compared: Sequence[Record], warm: Sequence[Sequence[Record]]) -> None:
    """Print a row for each call. `warm` holds the records of each later pass, which made the same calls."""
    times = [statistics.median(record.seconds for record in repeats) * 1e3 for repeats in zip(*warm, strict=True)]
    rows: list[list[Cell]] = [
        [
            record.key.op,
            (f"{record.key.backend} (fallback)", "yellow") if record.fallback else (record.key.backend, "cyan"),
            str(record.key.layout),
            " x ".join(f"{extent:,}" for extent in record.shape),
            f"{time:.2f}",
            _difference(record),
            (record.purpose, "dim"),
        ]
        for record, time in zip(compared, times, strict=True)
    ]
    rows.append([("all kernels", "bold"), "", "", "", (f"{sum(times):.2f}", "bold"), "", ""])
    say()
    headings = ["op", "backend", "layout", "float32 out", "warm ms", "vs reference", "purpose"]
    print_table(headings, rows, right=headings[3:6])


def _difference(record: Record) -> Cell:
    if record.error is None:
        return "-"
    if record.disagreement:
        return f"WRONG {record.error:.0e}", "bold red"
    return f"{record.error:.0e}" if record.error else "equal", "green"


def print_learning(first: Prediction, last: Prediction, steps: int) -> None:
    before, after = (np.mean(each.obstacles == each.labels) for each in (first, last))
    say(f"\nOver {steps} steps the loss went from {first.loss:.3f} to {last.loss:.3f}.")
    say(f"Cells labelled right went from {before:.0%} to {after:.0%}; {np.mean(~last.labels):.0%} of cells are free.")
