"""Loads well, and imports phikernels at its top. Its `add` raises when it is called."""

import phikernels as phi


@phi.hookimpl
def phikernels_backends():
    return [phi.Backend("sound", place="cpu", priority=40)]


@phi.hookimpl
def phikernels_load_kernels(backend):
    if backend == "sound":
        phi.register_kernel("relu", backend="sound", dtypes=["float64"])(lambda ctx, x: x.data.clip(0))
        phi.register_kernel("add", backend="sound", dtypes=["float64"])(explode)


def explode(ctx, x, y):
    raise NotImplementedError("out of fuel")
