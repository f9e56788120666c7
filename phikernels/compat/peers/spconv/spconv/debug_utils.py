"""The function that copies of spconv's layers call when they fail."""

from typing import Any

from phikernels.compat.absent import missing_names


def spconv_save_debug_data(data: Any) -> None:
    """Save nothing, as spconv does unless it is being debugged."""


__getattr__ = missing_names(__name__)
