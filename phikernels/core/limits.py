"""Sizes past which a call is refused, before anything is allocated."""

from phikernels.errors import InvalidArgumentError

# Sorted indices and rulebooks number sites, nodes, edges and sequence rows in 32 bits.
MAX_ROWS = 2**31 - 1
# One axis of a padded grid, so that int32 coordinates stay int32.
MAX_EXTENT = 2**31 - 1
# A whole padded grid, so that a flat coordinate plus a tap's offset fits in int64.
MAX_CELLS = 2**60
MAX_KERNEL_VOLUME = 2**15
MAX_SPATIAL_AXES = 4
MAX_OUTPUT_ELEMENTS = 2**36
MAX_THREADS = 4096


def require_within(what: str, size: int | None, limit: int) -> None:
    if size is not None and size > limit:
        raise InvalidArgumentError(f"{what} is {size:,}, past the limit of {limit:,}")
