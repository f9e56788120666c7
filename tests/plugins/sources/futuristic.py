"""Is written for another version of the plugin interface."""

import phikernels as phi


@phi.hookimpl
def phikernels_backends():
    return [phi.Backend("futuristic", place="cpu", priority=50, api_version=99)]


@phi.hookimpl
def phikernels_load_kernels(backend):
    if backend == "futuristic":
        phi.register_kernel("relu", backend="futuristic", dtypes=["float64"])(lambda ctx, x: x.data - 1)
