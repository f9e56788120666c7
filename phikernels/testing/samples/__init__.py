"""The inputs that each built-in op is tried on, by family. The tests take theirs from here too.

These modules may import the framework, but no backend and not torch.

- `<op>(dtype)` yields the samples for `phikernels check`. They are small and seeded, and aim at the places where
  kernels go wrong, not at what is typical.
- `<op>_workloads(dtype, scale)` yields the calls for `phikernels bench`. `scale` multiplies their numbers of rows.
- `<op>_at_random(draws)` returns one call with random sizes and attributes, for property-based tests. An op without
  one has its samples filled with random values.
"""
