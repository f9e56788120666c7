"""Warnings about a decision, each given once."""

import sys
import warnings
from collections.abc import Hashable
from types import FrameType

from phikernels.dispatcher.explanations import Cause
from phikernels.dispatcher.planning import Plan
from phikernels.errors import FallbackWarning, PluginWarning

UNAVAILABLE = Cause.UNAVAILABLE

_given: set[Hashable] = set()


def announced(plan: Plan) -> Plan:
    decision, key = plan.decision, plan.kernel.key
    for loser in decision.rejected:
        if loser.cause is UNAVAILABLE:
            warn_once((loser.backend, loser.reason), PluginWarning(f"{key.backend} serves {key.op} because {loser}"))
    if decision.absent_choice and (tuned := plan.settings.tuned):
        message = f"{tuned.path} chooses {decision.absent_choice} for {key.op}, but that kernel is not installed"
        warn_once((tuned.path, decision.absent_choice), PluginWarning(f"{message}, so the choice is passed over"))
    if decision.fallback and plan.settings.fallback == "warn":
        message = f"{key.op} has no kernel for {decision.asked}, so it is copied to the host and runs on {key.backend}"
        warn_once((key.op, decision.asked), FallbackWarning(message))
    return plan


def warn_once(subject: Hashable, warning: Warning) -> None:
    if subject not in _given:
        warnings.warn(warning, stacklevel=_depth_of_caller())
        # Not before, so that a warning turned into an error is raised by every call.
        _given.add(subject)


def _depth_of_caller() -> int:
    depth = 1
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_globals.get("__name__", "").startswith("phikernels."):
        depth, frame = depth + 1, frame.f_back
    return depth
