"""Keeps account of what a check has tried, and puts it in words."""

from collections import defaultdict
from dataclasses import dataclass, field


@dataclass
class Coverage:
    samples: int = 0
    variations: int = 0
    # For a case file: how many calls of a recorded program it stands for.
    recorded: int | None = None
    # The sizes that passed, by what they count.
    sizes: dict[str, set[int]] = field(default_factory=lambda: defaultdict(set))
    # The kinds of values, indices and calls that passed, by heading. Dicts keep their order.
    kinds: dict[str, dict[str, None]] = field(default_factory=lambda: defaultdict(dict))
    gaps: dict[str, None] = field(default_factory=dict)

    def note(self, heading: str, *kinds: str) -> None:
        self.kinds[heading] |= dict.fromkeys(kinds)

    def lack(self, what: str, why: str) -> None:
        self.gaps[f"{what}: {why}"] = None

    def lines(self) -> tuple[str, ...]:
        sizes = [
            f"{min(each):,} to {max(each):,} {noun} ({len(each)} sizes)" for noun, each in self.sizes.items() if each
        ]
        cases = [f"samples: {self.samples:,}, and variations of them: {self.variations:,}"] * bool(self.samples)
        cases += [f"recorded calls that the case stands for: {self.recorded:,}"] if self.recorded else []
        return (*cases, *sizes, *(f"{heading}: {', '.join(kinds)}" for heading, kinds in self.kinds.items()))
