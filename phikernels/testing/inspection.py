"""Runs one call on one backend under guard, and says what is wrong with it."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from phikernels.tensors.base import Tensor
from phikernels.tensors.comparison import difference
from phikernels.tensors.rulebooks import Rulebook
from phikernels.testing.calls import Call, Outputs, host_copy, place_of
from phikernels.testing.guards import Arena, as_bytes, shares_memory


class Conditions(NamedTuple):
    poison: int
    threads: int
    freezes_indices: bool


# The first poison is NaN in every float type and -1 in integers, which may be the right answer; the second is not.
FIRST = Conditions(poison=0xFF, threads=1, freezes_indices=False)
AGAIN = Conditions(poison=0x5B, threads=3, freezes_indices=True)


class Run(NamedTuple):
    outputs: Outputs
    values: dict[str, NDArray[Any]]


def faults(call: Call, backend: str, expected: Mapping[str, Tensor | None], repeat: bool) -> Iterator[str]:
    """What is wrong, gravest first. Take only the first: the others may be its consequences."""
    call = call.to(place_of(backend))
    indices = call.analyse().ranges
    frozen = {name: value.freeze() for name, value in call.named.items() if name in indices}
    # With frozen indices the second run builds the plans that a backend keeps, and the third finds them.
    schedule = [FIRST, *[AGAIN] * (2 if frozen else 1)] if repeat else [FIRST]
    runs: list[Run] = []
    for conditions in schedule:
        arena = Arena(place_of(backend), conditions.poison)
        staged = _staged(call, arena, frozen if conditions.freezes_indices else {})
        inputs = _parts(staged.named)
        before = _snapshot(inputs)
        arena.poison_heap({value.data.nbytes for value in expected.values() if value is not None})
        outputs = staged.run(backend, conditions.threads, arena.context)
        run = Run(outputs, _snapshot(_parts(outputs)))

        if trespass := arena.trespass():
            yield trespass
        yield from _changes("it changed its input: {}", before, _snapshot(inputs))
        yield from _aliases(outputs, staged.named, runs[-1].outputs if runs else {})
        yield from _unwritten(run, expected, conditions.poison)
        if runs:
            yield from _changes("the same call gave other bits the next time: {}", runs[0].values, run.values)
        else:
            yield from filter(None, (difference(name, outputs[name], wanted) for name, wanted in expected.items()))
        runs.append(run)


def _staged(call: Call, arena: Arena, frozen: Mapping[str, Tensor]) -> Call:
    tensors = (
        value if value is None or isinstance(value, Rulebook) else frozen.get(name) or arena.admit(name, value)
        for name, value in zip(call.op.inputs, call.tensors, strict=True)
    )
    return replace(call, tensors=tuple(tensors))


def _parts(tensors: Mapping[str, Tensor | None]) -> dict[str, Tensor]:
    """Each tensor, and its sites or offsets."""
    parts = {}
    for name, value in tensors.items():
        if value is not None:
            parts[name] = value
            parts |= {f"the structure of {name}, part {at}": part for at, part in enumerate(value._structure)}
    return parts


def _snapshot(parts: Mapping[str, Tensor]) -> dict[str, NDArray[Any]]:
    return {name: host_copy(value) for name, value in parts.items()}


def _element(name: str, array: NDArray[Any], flat: Any) -> str:
    return f"{name}[{', '.join(map(str, np.unravel_index(flat, array.shape)))}]"


def _changes(message: str, before: Mapping[str, NDArray[Any]], after: Mapping[str, NDArray[Any]]) -> Iterator[str]:
    for name, old in before.items():
        new = after[name]
        if (old.dtype, old.shape) != (new.dtype, new.shape):
            yield message.format(f"{name} was {old.dtype}{list(old.shape)}, then {new.dtype}{list(new.shape)}")
        elif (changed := np.flatnonzero((as_bytes(old) != as_bytes(new)).any(axis=1))).size:
            at = changed[0]
            yield message.format(f"{_element(name, old, at)} was {old.flat[at]!s}, then {new.flat[at]!s}")


def _aliases(outputs: Outputs, inputs: Mapping[str, Tensor], earlier: Outputs) -> Iterator[str]:
    """A frozen output, such as a rulebook, may be shared: nobody can write to it."""
    writable = {name: value for name, value in outputs.items() if value is not None and not value.frozen}
    for name, output in writable.items():
        others = itertools.chain(
            ((f"the input {each}", value) for each, value in inputs.items()),
            ((f"the output {each}", value) for each, value in writable.items() if each != name),
            ((f"{each} of an earlier call", value) for each, value in earlier.items() if value is not None),
        )
        for what, other in others:
            if shares_memory(output, other):
                yield f"{name} aliases {what}: they share memory"


def _unwritten(run: Run, expected: Mapping[str, Tensor | None], poison: int) -> Iterator[str]:
    for name, wanted in expected.items():
        found = run.values.get(name)
        if found is None or wanted is None or found.shape != wanted.data.shape:
            continue
        right = np.ravel(wanted.data)
        with np.errstate(all="ignore"):
            # The poison may happen to be the answer, or to be another NaN than the answer.
            wrong = (found.ravel() != right) & ~(np.isnan(found.ravel()) & np.isnan(right))
        if (missed := np.flatnonzero(wrong & (as_bytes(found) == poison).all(axis=1))).size:
            yield (
                f"{_element(name, found, missed[0])} was left unwritten, or comes from unwritten memory; "
                f"expected {right[missed[0]]} ({missed.size} of {found.size} elements)"
            )
