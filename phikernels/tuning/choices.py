"""Turns timings into the choices of a tuned file, and merges them with those that the file has."""

from collections.abc import Sequence
from pathlib import Path

from phikernels.dispatcher import tuning
from phikernels.dispatcher.tuning import Choice, Profile, Tuning
from phikernels.errors import InvalidArgumentError
from phikernels.testing.trials import Status
from phikernels.tuning.timing import Row, Timing


def earlier_choices(path: Path) -> Tuning:
    """Read the file that is about to be written. One that is damaged, or of a later version, is an error."""
    try:
        return tuning.load("--output", path) if path.is_file() else Tuning("", [])
    except InvalidArgumentError as error:
        if b"choices" in path.read_bytes().replace(b"\0", b""):
            raise InvalidArgumentError(f"{error}; mend it or remove it, or write to another file") from None
    return Tuning("", [])


def new_choices(winners: Sequence[Sequence[Timing]]) -> list[Choice]:
    """Make one choice for each profile. The cases of one signature differ only in their values."""
    chosen = (
        Choice(Profile.of(each.analysis), each.target.backend, each.target.variant)
        for row in winners
        for each in row
        if each.analysis
    )
    return list({repr(each.profile): each for each in chosen}.values())


def still_standing(earlier: Tuning, winners: Sequence[Sequence[Timing]], rows: Sequence[Row]) -> list[Choice]:
    """Leave out each earlier choice that holds for a call that was tuned again, or whose kernel has now failed."""
    replaced = [old for row in winners for each in row if each.analysis for old in earlier.matching(each.analysis)]
    failed = [(w, each.target) for w, timings in rows for each in timings if each.status is Status.FAILED]

    def has_failed(choice: Choice) -> bool:
        dtypes = {text.partition("[")[0] for text in choice.profile.inputs.values()}
        kernel = choice.profile.op, choice.backend, choice.variant
        return any(kernel == (w.op, *target[:2]) and (w.dtype.name in dtypes or not dtypes) for w, target in failed)

    return [each for each in earlier.choices if each not in replaced and not has_failed(each)]
