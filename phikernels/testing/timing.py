"""Times ops on their workloads, for `phikernels bench`."""

import fnmatch
import math
import pkgutil
import statistics
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from phikernels.core.dtypes import DType
from phikernels.dispatcher.calls import dispatch
from phikernels.dispatcher.settings import options
from phikernels.registry import listing
from phikernels.registry.places import kind_of
from phikernels.registry.schema import Op
from phikernels.registry.tables import registry
from phikernels.testing.backward import backward_call, forward_call, with_out_grad
from phikernels.testing.calls import Call, place_of
from phikernels.testing.cases import Case, case_of, sample_cases

MIN_CALLS = 3


class Timing(NamedTuple):
    op: str
    workload: str
    backend: str
    # The median of `calls` calls.
    seconds: float
    calls: int


def timings(backends: Sequence[str], pattern: str, dtype: DType, budget: float) -> Iterator[Timing]:
    """Each backend's time on each workload that it takes, for about `budget` seconds apiece."""
    wanted = {kernel.key.op for name in backends for kernel in listing.kernels(pattern, name, dtype=dtype)}
    for op in sorted(registry.ops.values(), key=lambda op: op.name):
        for name, case in _workloads(op, dtype) if wanted & {op.name, op.grad} else ():
            for backend in backends:
                for call in _calls(case, backend, with_gradient=op.grad in wanted):
                    if fnmatch.fnmatchcase(call.op.name, pattern) and call.decide(backend).kernel:
                        seconds = _measure(call, backend, budget)
                        yield Timing(call.op.name, name, backend, statistics.median(seconds), len(seconds))


def _workloads(op: Op, dtype: DType) -> Iterable[tuple[str, Case]]:
    """From the function `<op>_workloads` beside the op's samples; without one, its largest sample."""
    samples = pkgutil.resolve_name(op.samples) if isinstance(op.samples, str) else op.samples
    module = sys.modules.get(getattr(samples, "__module__", ""))
    if workloads := getattr(module, f"{op.name}_workloads", None):
        return ((name, case_of(op, sample)) for name, sample in workloads(dtype))
    by_size = sorted(sample_cases(op, dtype), key=lambda case: math.prod(case.key_tensor.data.shape))
    return [("its largest sample", case) for case in by_size[-1:]]


def _calls(case: Case, backend: str, with_gradient: bool) -> Iterator[Call]:
    """As in a training loop: the tensors are on the backend's place, and the indices are frozen."""
    place, forward = place_of(backend), forward_call(case)
    forward = forward.to(place)
    for name in forward.analyse().ranges.keys() & forward.named:
        forward = forward.replacing(name, forward.named[name].freeze())
    yield forward
    source = next((name for name in (backend, "reference") if forward.decide(name).kernel), None)
    if with_gradient and source:
        outputs = forward.run(source)
        if backward := backward_call(replace(with_out_grad(case, outputs), inputs=forward.tensors), outputs):
            yield backward.to(place)


def _measure(call: Call, backend: str, budget: float) -> list[float]:
    place = place_of(backend)

    def once() -> float:
        start = time.perf_counter()
        dispatch(call.op.name, *call.tensors, **call.attrs)
        kind_of(place).synchronize(place.device)
        return time.perf_counter() - start

    with options(backends=[backend], verify=False):
        # The first call compiles, and builds the rulebook or edge plan.
        once()
        seconds, deadline = [once() for _ in range(MIN_CALLS)], time.perf_counter() + budget
        while time.perf_counter() < deadline:
            seconds.append(once())
    return seconds
