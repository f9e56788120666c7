"""Raises after it has added an op, a kernel, and an override of another backend's kernel."""

import phikernels as phi


@phi.hookimpl
def phikernels_backends():
    return [phi.Backend("halfway", place="cpu", priority=50)]


@phi.hookimpl
def phikernels_load_kernels(backend):
    if backend == "halfway":
        phi.define_op("leftover")(lambda x: x)
        phi.register_kernel("relu", backend="halfway", dtypes=["float64"])(lambda ctx, x: x.data - 1)
        phi.register_kernel("relu", backend="reference", dtypes=["float64"], override=True)(lambda ctx, x: x.data - 1)
        raise RuntimeError("the licence server is down")
