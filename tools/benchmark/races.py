"""What a benchmark is made of, and how its entrants are checked and timed."""

import functools
import importlib.util
import statistics
import sys
import time
import tracemalloc
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

import phikernels as phi
from tools.benchmark.serial import serial_share

Array: TypeAlias = NDArray[Any]

OURS = "phikernels"
# Relative to the largest element. Peers add in other orders, and some add the half types in their own precision.
AGREEMENT = {2: 5e-2, 4: 1e-4, 8: 1e-10}
ROUNDS = 5
BURST_SECONDS = 0.12
# An entrant that has run twice and used this long is far from the front, and sits out the other rounds.
PATIENCE_SECONDS = 2.0


def on_host(result: Any) -> list[Array]:
    """Any library's tensor, or several, as NumPy arrays."""
    if isinstance(result, tuple | list):
        return [array for part in result for array in on_host(part)]
    if isinstance(result, phi.Tensor):
        return [result.values.numpy()]
    if str(getattr(result, "dtype", None)) == "torch.bfloat16":
        result = result.float()
    return [np.asarray(result.detach().cpu() if hasattr(result, "detach") else result)]


class Run(NamedTuple):
    """`call` is timed. `read` turns its result into arrays that line up with ours."""

    call: Callable[[], Any]
    read: Callable[[Any], list[Array]] = on_host


# An entrant's run for each phase that it has: "cold", "warm", "backward" or "step".
Runs: TypeAlias = dict[str, Run]


class Entrant(NamedTuple):
    name: str
    needs: str
    prepare: Callable[[], Runs]


@dataclass(frozen=True)
class Race:
    """One workload. `flops` or `traffic` (bytes) is the least that a warm forward pass must do."""

    title: str
    entrants: Sequence[Entrant]
    targets: dict[str, float] = field(default_factory=dict)
    flops: float = 0
    traffic: float = 0
    # How many times each timed call does its work, for work too short to time alone.
    repeats: int = 1
    # How closely each array of the result must agree, in place of `AGREEMENT`.
    agreement: Sequence[float] = ()
    # Whether each call takes the next input of a series, so that only the entrants' first calls can be compared.
    is_series: bool = False


@dataclass(frozen=True)
class Result:
    title: str
    phase: str
    seconds: dict[str, float]
    target: float | None
    share_of_limit: float | None
    peak_bytes: int
    serial_share: float | None
    disagreeing: list[str]

    @property
    def fastest_peer(self) -> str | None:
        return min((name for name in self.seconds if name != OURS), key=self.seconds.__getitem__, default=None)

    @property
    def ratio(self) -> float | None:
        return self.seconds[self.fastest_peer] / self.seconds[OURS] if self.fastest_peer else None


class Limits(NamedTuple):
    flops_per_second: float
    bytes_per_second: float


def _host_seconds(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def _device_seconds(call: Callable[[], Any]) -> float:
    import cupy

    start, end = cupy.cuda.Event(), cupy.cuda.Event()
    start.record()
    call()
    end.record()
    end.synchronize()
    return float(cupy.cuda.get_elapsed_time(start, end)) / 1000


def time_interleaved(calls: dict[str, Callable[[], Any]], place: str, rounds: int = ROUNDS) -> dict[str, float]:
    """Each call's least time on the host, or its median on a device, over rounds in which they take turns."""
    clock, summary = (_host_seconds, min) if place == "cpu" else (_device_seconds, statistics.median)
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            if len(samples[name]) >= 2 and sum(samples[name]) > PATIENCE_SECONDS:
                continue
            # The last library's workers spin for a while before they sleep.
            time.sleep(0.02)
            deadline = time.perf_counter() + BURST_SECONDS
            samples[name].append(clock(call))
            while time.perf_counter() < deadline:
                samples[name].append(clock(call))
    return {name: float(summary(times)) for name, times in samples.items()}


def _peak_bytes(call: Callable[[], Any], place: str) -> int:
    """The most memory that one of our calls holds at once, its outputs included."""
    if place != "cpu":
        import cupy

        pool = cupy.get_default_memory_pool()
        pool.free_all_blocks()
        before = pool.total_bytes()
        # Calls through the PyTorch bridge take their memory from torch's pool instead.
        torch_pool = sys.modules["torch"].cuda if "torch" in sys.modules else None
        if torch_pool and torch_pool.is_initialized():
            torch_pool.reset_peak_memory_stats()
            before += torch_pool.memory_allocated()
        call()
        return int(pool.total_bytes() + (torch_pool.max_memory_allocated() if torch_pool else 0) - before)
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def _agrees(found: list[Array], wanted: list[Array], agreement: Sequence[float]) -> bool:
    tolerances = agreement or [AGREEMENT[each.itemsize] for each in wanted]
    return len(found) == len(wanted) and all(
        a.shape == b.shape and np.abs(a - b).max() <= tolerance * np.abs(b).max()
        for a, b, tolerance in zip(found, wanted, tolerances, strict=True)
    )


def _checked_result(name: str, run: Run) -> list[Array]:
    """spconv's CPU scatter races with itself on several threads, so it is checked on one, and timed on them all."""
    if name != "spconv":
        return run.read(run.call())
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    result = run.read(run.call())
    torch.set_num_threads(threads)
    return result


def line_up(race: Race) -> tuple[dict[str, Runs], dict[str, str]]:
    """The runs of each entrant that can take part, and why each of the others cannot."""
    ready, absent = {}, {}
    for name, needs, prepare in race.entrants:
        if importlib.util.find_spec(needs) is None:
            absent[name] = f"{needs} is not installed"
            continue
        try:
            ready[name] = prepare()
        except Exception as error:
            if name == OURS:
                raise
            # For example, a build for the CPU alone in the GPU's table.
            absent[name] = f"{type(error).__name__} in {race.title}: {error}".splitlines()[0]
    return ready, absent


def run_race(race: Race, entrants: dict[str, Runs], place: str, limits: Limits, rounds: int) -> Iterator[Result]:
    for phase, ours in entrants.get(OURS, {}).items():
        runs = {name: phases[phase] for name, phases in entrants.items() if phase in phases}
        # This is also each entrant's warm-up.
        wanted = ours.read(ours.call())
        compared = [name for name in runs if name != OURS or not race.is_series]
        disagreeing = [
            name for name in compared if not _agrees(_checked_result(name, runs[name]), wanted, race.agreement)
        ]
        timed = time_interleaved({name: run.call for name, run in runs.items()}, place, rounds)
        seconds = {name: each / race.repeats for name, each in timed.items()}
        # A backward pass is two products, but moves about the same bytes.
        flops = race.flops * (2 if phase == "backward" else 1)
        floor = max(flops / limits.flops_per_second, race.traffic / limits.bytes_per_second)
        share, peak = floor / seconds[OURS] or None, _peak_bytes(ours.call, place)
        serial = serial_share(ours.call) if place == "cpu" else None
        yield Result(race.title, phase, seconds, race.targets.get(phase), share, peak, serial, disagreeing)


def our_runs(op: str, fresh: Callable[[], Sequence[Any]], kept: Sequence[Any], grad: Any, **attrs: Any) -> Runs:
    """Cold starts from `fresh()`, and warm and backward from `kept`, whose sorted indices and rulebooks are cached."""

    def first_output(result: Any) -> list[Array]:
        return on_host(result[0])

    pullback = phi.vjp(op, *kept, **attrs)[1]
    return {
        "cold": Run(lambda: phi.dispatch(op, *fresh(), **attrs), first_output),
        "warm": Run(functools.partial(phi.dispatch, op, *kept, **attrs), first_output),
        "backward": Run(lambda: [each for each in pullback(grad) if each is not None]),
    }
