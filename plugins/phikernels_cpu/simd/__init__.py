"""A small vector language for Numba: raw pointers, vectors held in registers, and tiles of them.

Numba's own loops are vectorised only where LLVM can prove it safe, which it cannot for rows reached through an
index. These types say outright what goes in registers. These modules may import `runtime`, and nothing else of the
backend.
"""
