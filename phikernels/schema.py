"""An op's definition: its signature, and the rules hung on its name."""

import inspect
import pkgutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeAlias

from phikernels.dtypes import DType
from phikernels.errors import InvalidArgumentError, suggest
from phikernels.metas import Meta

Attrs: TypeAlias = dict[str, Any]
Metas: TypeAlias = tuple[Meta | None, ...]
# A call's tensor arguments and attributes.
Sample: TypeAlias = tuple[Sequence[Any], Mapping[str, Any]]
Samples: TypeAlias = Callable[[DType], Iterable[Sample]]

REQUIRED = inspect.Parameter.empty


@dataclass(frozen=True, eq=False)
class Op:
    """See `define_op` for the meaning of each rule. `function` is what users call, and `body` infers."""

    name: str
    body: Callable[..., Any]
    function: Callable[..., Any]
    outputs: tuple[str, ...]
    key: str | None = None
    grad: str | None = None
    normalize: Callable[..., Mapping[str, Any]] | None = None
    bounds: Callable[..., Mapping[str, range]] | None = None
    validate: Callable[..., None] | None = None
    samples: Samples | str | None = None
    plugin: str | None = field(default=None, repr=False)

    @cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.body)

    @cached_property
    def inputs(self) -> tuple[str, ...]:
        """The names of the tensor arguments."""
        return tuple(name for name, p in self.signature.parameters.items() if p.kind is not p.KEYWORD_ONLY)

    @cached_property
    def optional_inputs(self) -> frozenset[str]:
        """Tensor arguments that may be None: they default to it, or their annotation allows it."""
        parameters = (self.signature.parameters[name] for name in self.inputs)
        return frozenset(p.name for p in parameters if p.default is None or _may_be_none(p.annotation))

    @cached_property
    def defaults(self) -> Attrs:
        """Every attribute, with its default or `REQUIRED`."""
        return {name: p.default for name, p in self.signature.parameters.items() if p.kind is p.KEYWORD_ONLY}

    @cached_property
    def key_position(self) -> int:
        return self.inputs.index(self.key) if self.key else 0

    def bind(self, arguments: Sequence[Any], keywords: Attrs) -> tuple[tuple[Any, ...], Attrs]:
        """One value for each tensor argument, and the attributes that were given."""
        if len(arguments) > len(self.inputs):
            attributes = f"; give {', '.join(self.defaults)} by keyword" if self.defaults else ""
            raise InvalidArgumentError(
                f"takes the tensors ({', '.join(self.inputs)}), got {len(arguments)} positional arguments{attributes}"
            )
        attrs, tensors = dict(keywords), list(arguments)
        for name in self.inputs[len(arguments) :]:
            if name not in attrs and self.signature.parameters[name].default is REQUIRED:
                raise InvalidArgumentError(f"the tensor argument {name} is missing")
            tensors.append(attrs.pop(name, None))
        for name in attrs:
            if name in self.inputs:
                raise InvalidArgumentError(f"{name} is given twice")
            if name not in self.defaults:
                hint = suggest(name, self.defaults) if self.defaults else "the op has none"
                raise InvalidArgumentError(f"unknown attribute {name!r}; {hint}")
        return tuple(tensors), attrs

    def canonical(self, metas: Metas, given: Attrs) -> Attrs:
        """Every attribute, in the form that kernels see."""
        attrs = self.defaults | given
        for name, value in attrs.items():
            if value is REQUIRED:
                raise InvalidArgumentError(f"the attribute {name} is missing")
        changed = self.normalize(*metas, **attrs) if self.normalize else {}
        if not isinstance(changed, Mapping) or not changed.keys() <= attrs.keys():
            raise InvalidArgumentError(f"its normalize must return a dict of some of {tuple(attrs)}, got {changed!r}")
        return attrs | dict(changed)

    def infer(self, metas: Metas, attrs: Attrs) -> Metas:
        """Each output's metadata, from canonical attributes."""
        inferred = self.body(*metas, **attrs)
        outputs = tuple(inferred) if isinstance(inferred, tuple | list) else (inferred,)
        if len(outputs) != len(self.outputs) or not all(isinstance(meta, Meta | None) for meta in outputs):
            raise InvalidArgumentError(
                f"its definition must return a Meta or None for each of {self.outputs}, got {inferred!r}"
            )
        return outputs

    def ranges(self, metas: Metas, attrs: Attrs) -> Mapping[str, range]:
        """The valid values of each index argument."""
        ranges = self.bounds(*metas, **attrs) if self.bounds else {}
        if not isinstance(ranges, Mapping) or not all(
            name in self.inputs and isinstance(valid, range) and valid.step == 1 for name, valid in ranges.items()
        ):
            raise InvalidArgumentError(f"its bounds must map some of {self.inputs} to a range, got {ranges!r}")
        return ranges

    def sample_calls(self, dtype: DType) -> Iterable[Sample]:
        samples = pkgutil.resolve_name(self.samples) if isinstance(self.samples, str) else self.samples
        return samples(dtype) if samples else ()


def _may_be_none(annotation: Any) -> bool:
    # Read as text, since it may be a string, and an unannotated argument rules nothing out.
    return annotation is REQUIRED or "None" in str(annotation) or "Optional" in str(annotation)
