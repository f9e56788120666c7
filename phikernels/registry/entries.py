"""What the registry holds beside ops: backends and kernels."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple

from phikernels.core.dtypes import DType, as_dtype
from phikernels.core.layouts import Layout, as_layout
from phikernels.errors import InvalidArgumentError

# The version of the plugin interface. It changes only if a plugin written for it would stop working.
API_VERSION = 1


@dataclass(frozen=True)
class Backend:
    """A way of computing on one kind of place. Among a place's backends, the highest `priority` is tried first.

    `probe` returns None if the backend can run here, or else the reason why not. It is asked once.
    `precompile` is called by `phikernels compile`, to compile whatever the ops' samples do not reach.
    """

    name: str
    _: KW_ONLY
    place: str
    priority: int = 0
    probe: Callable[[], str | None] | None = None
    api_version: int | None = None
    precompile: Callable[[], None] | None = None

    def __post_init__(self) -> None:
        for argument, kind in (("name", str), ("place", str), ("priority", int)):
            if not isinstance(value := getattr(self, argument), kind) or value == "":
                raise InvalidArgumentError(f"Backend: {argument} must be of type {kind.__name__}, got {value!r}")
        if self.probe is not None and not callable(self.probe):
            raise InvalidArgumentError(f"Backend: probe must be a function, got {self.probe!r}")


# Its kernels only dispatch other ops, so they serve every place. Tools that need one place use the host.
COMPOSITE = Backend("composite", place="cpu", api_version=API_VERSION)
# The backend that the others are compared with.
REFERENCE = "reference"


@dataclass(frozen=True, kw_only=True)
class Arg:
    """The form in which a kernel wants one tensor argument. The dispatcher converts it; None leaves it as it is.

    With `strided`, the kernel takes any view as it is, and no contiguous copy is made.
    """

    dtype: Any = None
    layout: Layout | None = None
    place: str | None = None
    strided: bool = False

    def __post_init__(self) -> None:
        if self.dtype is not None:
            object.__setattr__(self, "dtype", as_dtype(self.dtype))
        if self.layout is not None:
            object.__setattr__(self, "layout", as_layout(self.layout))


class KernelKey(NamedTuple):
    """What a kernel is registered under."""

    op: str
    backend: str
    layout: Layout
    dtype: DType

    def __hash__(self) -> int:
        # A dtype's hash can change; see `mend_dtypes`. Any library's pickle may do that.
        return hash((self.op, self.backend, self.layout))

    def __str__(self) -> str:
        return f"{self.op} ({self.backend}, {self.layout}, {self.dtype})"


@dataclass(frozen=True, eq=False)
class Kernel:
    """A function registered under one key."""

    key: KernelKey
    function: Callable[..., Any]
    inputs: Mapping[str, Arg] = field(repr=False)
    supports: Callable[..., str | None] | None = field(repr=False)
    # The plugin that was loading when it was registered.
    plugin: str | None = field(repr=False)
    variant: str | None = field(default=None, repr=False)
    priority: int = field(default=0, repr=False)
    # False if the last bits of its results may differ from run to run.
    deterministic: bool = field(default=True, repr=False)

    @property
    def label(self) -> str:
        """`backend`, or `backend/variant`, as the option `prefer` spells it."""
        return self.key.backend if self.variant is None else f"{self.key.backend}/{self.variant}"

    def __str__(self) -> str:
        variant = "" if self.variant is None else f", variant {self.variant}"
        return f"{qualified_name(self.function)} for {self.key}{variant}"


def qualified_name(function: Callable[..., Any]) -> str:
    name = getattr(function, "__qualname__", None)
    return f"{getattr(function, '__module__', None)}.{name}" if name else repr(function)


def same_definition(first: Callable[..., Any], second: Callable[..., Any]) -> bool:
    """Whether one function is the other defined again, as by a notebook cell that is run twice."""
    name = qualified_name(first)
    # A wrapper borrows the name of the function that it wraps, and is still another function.
    if name != qualified_name(second) or inspect.unwrap(second, stop=lambda inner: inner is first) is first:
        return first is second
    # All lambdas share one name, so it takes the same code to make them the same.
    return not name.endswith("<lambda>") or getattr(first, "__code__", first) == getattr(second, "__code__", second)
