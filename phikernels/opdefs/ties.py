"""The attribute `ties`, which says who gets the gradient where several inputs equal a minimum or a maximum."""

from typing import Any

from phikernels.core import attributes
from phikernels.core.dtypes import is_floating
from phikernels.core.metas import Meta

# A kernel or a case file that does not name the attribute follows PHI.
IMPLIED_TIES = {"ties": "all"}


def normalize_ties(ties: Any, values: Meta, *, can_tie: bool = True) -> dict[str, Any]:
    """Choose "all" wherever there is nothing to split, so that a kernel which has only that rule serves the call."""
    rule = attributes.choice("ties", ties, ("split", "all"))
    return {"ties": rule if can_tie and is_floating(values.dtype) else "all"}
