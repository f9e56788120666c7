"""The steps that families of ops share, such as sorting an index, building a rulebook and reducing segments.

A primitive allocates its outputs, cuts the work into jobs, and calls a loop for each job. It may import other
primitives, `loops` and `runtime`, but no family.
"""
