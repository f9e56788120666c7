"""What every other layer of the backend uses: kernel registration, threads, and the types of the loops' arguments.

These modules import only the public names of `phikernels`, and never Numba.
"""
