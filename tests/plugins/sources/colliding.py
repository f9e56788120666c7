"""Registers a key that reference already holds."""

import phikernels as phi


@phi.hookimpl
def phikernels_backends():
    return [phi.Backend("colliding", place="cpu", priority=50)]


@phi.hookimpl
def phikernels_load_kernels(backend):
    if backend == "colliding":
        phi.register_kernel("relu", backend="colliding", dtypes=["float64"])(lambda ctx, x: x.data - 1)
        phi.register_kernel("relu", backend="reference", dtypes=["float64"])(lambda ctx, x: x.data - 1)
