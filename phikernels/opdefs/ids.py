"""The rules that are shared by the ops which take `segment_ids` and `num_segments`."""

from typing import Any

from phikernels.core import attributes
from phikernels.core.limits import MAX_ROWS, require_within
from phikernels.core.metas import Meta
from phikernels.opdefs.checks import require_index, require_rows


def normalize_count(*metas: Meta | None, num_segments: Any) -> dict[str, Any]:
    return {"num_segments": attributes.integer("num_segments", num_segments, 0, MAX_ROWS)}


def id_range(*metas: Meta | None, num_segments: int, **others: Any) -> dict[str, range]:
    return {"segment_ids": range(num_segments)}


def check_ids(name: str, values: Meta, segment_ids: Meta) -> None:
    if not values.ndim or (values.shape[0] is not None and values.shape[0] > MAX_ROWS):
        require_rows(name, values)
        require_within(f"the number of rows in {name}", values.shape[0], MAX_ROWS)
    require_index("segment_ids", segment_ids, values.shape[:1])
