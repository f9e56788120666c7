"""Results as Markdown, and as a chart."""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path

from phikernels.core.drafts import drafted
from tools.benchmark.races import OURS, Result

HEADER = (
    "| Workload | Phase | phikernels | Fastest peer | Its time | Ratio | Target | Share of limit | Serial | Peak MB |\n"
    "|---|---|--:|---|--:|--:|--:|--:|--:|--:|"
)
PHASE_COLOURS = {"cold": "#3b7dd8", "warm": "#e08a2e", "backward": "#4a9d6b", "step": "#8a56b8"}


def _duration(seconds: float) -> str:
    return f"{seconds * 1e6:.3g} us" if seconds < 5e-4 else f"{seconds * 1e3:.{2 if seconds < 0.01 else 1}f} ms"


def line(result: Result) -> str:
    peer, ratio = result.fastest_peer, result.ratio
    missed = ratio is not None and result.target is not None and ratio < result.target
    cells = [
        result.title,
        result.phase,
        _duration(result.seconds[OURS]),
        (peer or "none") + "".join(f" ({name} disagrees)" for name in result.disagreeing),
        _duration(result.seconds[peer]) if peer else "",
        f"{ratio:.2f}" if ratio else "",
        f"{result.target:g}{', missed' if missed else ''}" if result.target else "",
        f"{result.share_of_limit:.0%}" if result.share_of_limit else "",
        "" if result.serial_share is None else f"{result.serial_share:.0%}",
        f"{result.peak_bytes / 1e6:.0f}",
    ]
    return f"| {' | '.join(cells)} |"


def draw(results: Sequence[Result], path: Path) -> None:
    """One row for each workload, with a dot for each phase's ratio to the fastest peer."""
    from matplotlib.figure import Figure

    titles = list(dict.fromkeys(result.title for result in results))
    figure = Figure((8, 1 + 0.3 * len(titles)), dpi=110, layout="constrained")
    axes = figure.subplots()
    for shift, (phase, colour) in enumerate(PHASE_COLOURS.items(), -1):
        shown = [result for result in results if result.phase == phase and result.ratio]
        heights = [titles.index(result.title) + 0.14 * (shift - 0.5) for result in shown]
        axes.scatter([result.ratio or 0 for result in shown], heights, color=colour, label=phase, zorder=3)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xscale("log")
    ticks = [0.5, 1, 2, 5, 10, 20, 50]
    axes.set_xticks(ticks, [f"{tick:g}x" for tick in ticks])
    axes.set_yticks(range(len(titles)), titles)
    axes.invert_yaxis()
    axes.set_xlabel("Speed relative to the fastest peer")
    axes.grid(alpha=0.25)
    axes.legend(loc="lower right")
    with drafted(path) as draft:
        figure.savefig(draft, format=path.suffix[1:] or "png")


def save_json(results: Sequence[Result], path: Path) -> None:
    with drafted(path) as draft:
        draft.write_text(json.dumps([dataclasses.asdict(result) for result in results], indent=1))
