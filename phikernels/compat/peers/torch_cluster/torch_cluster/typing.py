"""Says which optional operators exist."""

WITH_PTR_LIST = False
