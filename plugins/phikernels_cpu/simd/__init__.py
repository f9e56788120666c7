"""A small vector language for Numba, and its compiler. It may import `runtime`, and nothing else of the backend.

Numba vectorises a loop only where LLVM can prove that safe, which it cannot for rows that are reached through an
index. With these types a loop says itself which values stay in vector registers. This one adds up chosen rows:

    >>> import numpy as np
    >>> from phikernels_cpu.loops import strips
    >>> from phikernels_cpu.simd.compiler import Loop
    >>> from phikernels_cpu.simd.vectors import filled, lanes_of, leading, load, store
    >>> @Loop
    ... def sum_rows(x, rows, count, out, width, strip):
    ...     for column in range(0, width, lanes_of(strip)):
    ...         columns = leading(strip, width - column)
    ...         total = filled(0, columns)
    ...         for at in range(count):
    ...             total += load(x, rows[at] * width + column, columns)
    ...         store(out, column, total, columns)
    >>> x, out = np.arange(12, dtype=np.float16).reshape(4, 3), np.empty(3, np.float16)
    >>> sum_rows(x, np.array([0, 3]), 2, out, 3, strips.for_rows(x.dtype, 3))
    >>> out.tolist()
    [9.0, 11.0, 13.0]

- `@Loop` compiles the function for the types of the arguments that it meets, and runs it without the GIL. A loop may
  use numbers, tuples, `range` and helpers marked `@inlined`. It cannot allocate, raise or define a function.
- An array arrives as a pointer to its first element. It has no shape and no bounds checks, so sizes are arguments too.
- A *strip* says how many columns are handled at once, and in which dtype they are computed. It is fixed by compiling,
  so `lanes_of(strip)` is a constant. So is `argument is None`, and the branch that is not taken is never compiled.
- `leading` gives a *mask* of the columns that remain in the row. Loads and stores touch only those, so the end of a row
  needs no code of its own.
- `load` gives a *vector*, which has `+ - * /` and comparisons. It widens float16 to float32, and `store` rounds back.

`kinds` defines those types, `vectors`, `conversions` and `builtins` their operations, and `tiles` the block of a matrix
product. `matrices` drives the matrix unit, and `target` describes the processor. `compiler`, `pipeline`, `entry` and
`fingerprints` compile and cache loops.
"""
