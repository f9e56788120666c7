"""What the commands say about ops and backends, read from the registry."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar

from phikernels.registry import discovery, listing
from phikernels.registry.entries import Kernel, KernelKey
from phikernels.registry.schema import Op
from phikernels.registry.tables import registry

K = TypeVar("K", bound=Hashable)

NOT_DETERMINISTIC = "not deterministic"


def signature_of(op: Op) -> str:
    """The op as a caller writes it, and the names of what it returns."""
    parameters = [parameter.replace(annotation=parameter.empty) for parameter in op.signature.parameters.values()]
    call = op.signature.replace(parameters=parameters, return_annotation=op.signature.empty)
    return f"{op.name}{call} -> {', '.join(op.outputs)}"


def grouped(kernels: Iterable[Kernel], key: Callable[[Kernel], K]) -> dict[K, list[Kernel]]:
    groups: dict[K, list[Kernel]] = {}
    for kernel in kernels:
        groups.setdefault(key(kernel), []).append(kernel)
    return groups


def dtype_names(kernels: Iterable[Kernel]) -> list[str]:
    return sorted({kernel.key.dtype.name for kernel in kernels})


def key_record(key: KernelKey, variant: str | None) -> dict[str, Any]:
    return {field: str(value) for field, value in key._asdict().items()} | {"variant": variant}


def why_unavailable(backend: str) -> str | None:
    """Why a backend, or the plugin that would have brought it, cannot serve here; None if it can."""
    if backend in registry.backends:
        return registry.unavailable(registry.backends[backend])
    return discovery.failed_backends()[backend].failure


def notes_on(kernel: Kernel) -> list[str]:
    return [
        *[NOT_DETERMINISTIC] * (not kernel.deterministic),
        *["unavailable"] * bool(why_unavailable(kernel.key.backend)),
    ]


def backend_names() -> list[str]:
    """Every backend in the order of dispatch, the host's first, and then those whose plugins failed."""
    listing.load_everything()
    ranked = sorted(registry.backends.values(), key=lambda b: (b.place != "cpu", b.place, -b.priority, b.name))
    return [*(backend.name for backend in ranked), *discovery.failed_backends()]
