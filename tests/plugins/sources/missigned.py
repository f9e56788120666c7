"""Has a kernel whose signature is not its op's."""

import phikernels as phi


@phi.hookimpl
def phikernels_backends():
    return [phi.Backend("missigned", place="cpu", priority=50)]


@phi.hookimpl
def phikernels_load_kernels(backend):
    if backend == "missigned":
        phi.register_kernel("relu", backend="missigned", dtypes=["float64"])(lambda ctx, x, slope: x.data - 1)
