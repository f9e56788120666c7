"""Runs a call that is traced, watched or verified."""

import time
from collections.abc import Sequence
from typing import Any

from phikernels.dispatcher.execution import execute
from phikernels.dispatcher.planning import Plan
from phikernels.dispatcher.tracing import TraceRecord, open_traces, watchers
from phikernels.dispatcher.verification import verified
from phikernels.registry.places import kind_of


def execute_observed(plan: Plan, tensors: Sequence[Any]) -> Any:
    return verified(plan, tensors, lambda: _watched(plan, tensors)) if plan.settings.verify else _watched(plan, tensors)


def _watched(plan: Plan, tensors: Sequence[Any]) -> Any:
    # A watcher sees the arguments before an in-place kernel changes them.
    listeners = [*(records.append for records in open_traces.get()), *(watch(plan, tensors) for watch in watchers)]
    decision = plan.decision
    kind, device = kind_of(decision.runs_on), decision.runs_on.device
    if listeners:
        kind.synchronize(device)
    start = time.perf_counter()
    outputs = execute(plan, tensors)
    if listeners:
        kind.synchronize(device)
        seconds = time.perf_counter() - start
        record = TraceRecord(plan.kernel.key, seconds, decision.transforms, decision.fallback, plan.kernel.variant)
        for listen in listeners:
            listen(record)
    return outputs
