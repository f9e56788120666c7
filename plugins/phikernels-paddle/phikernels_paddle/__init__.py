"""Some of PHI's ordinary ops in the namespace `paddle`, and the backends `numpy` and `torch` that serve them."""

import importlib
import importlib.util

import phikernels as phi

# The NumPy kernels are also the ops' `reference` kernels, which `phikernels check` compares the others with.
KERNEL_MODULES = {"numpy": "on_numpy", "reference": "on_numpy", "torch": "on_torch", "composite": "composite"}


def _why_no_torch() -> str | None:
    return None if importlib.util.find_spec("torch") else "PyTorch is not installed"


@phi.hookimpl
def phikernels_backends() -> list[phi.Backend]:
    return [
        phi.Backend("numpy", place="cpu", priority=2, api_version=1),
        phi.Backend("torch", place="cpu", priority=1, probe=_why_no_torch, api_version=1),
    ]


@phi.hookimpl
def phikernels_ops() -> None:
    importlib.import_module(f"{__name__}.ops")


@phi.hookimpl
def phikernels_load_kernels(backend: str) -> None:
    if backend in KERNEL_MODULES:
        for op, function in importlib.import_module(f"{__name__}.{KERNEL_MODULES[backend]}").KERNELS.items():
            # A view must share the caller's memory, so its kernel takes the argument with no contiguous copy.
            inputs = {"x": phi.Arg(strided=True)} if op == "transpose" else {}
            dtypes = ["float32", "float64"]
            phi.register_kernel(f"paddle.{op}", backend=backend, dtypes=dtypes, inputs=inputs)(function)
