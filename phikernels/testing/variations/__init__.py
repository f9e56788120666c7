"""Makes new cases from an op's samples. Nothing here knows an op: its own checks and its oracle say what is valid.

- `sizes` lists the numbers in a call that may be sizes, and `resizing` builds a call with other ones.
- `dimensions` finds which of them must change together.
- `values` and `patterns` draw other values, indices, offsets and sites.
- `plan` chooses the variations of a default check. `enlarging`, `search` and `huge` make those for a kernel that
  declines the samples, and for `--deep`.
"""
