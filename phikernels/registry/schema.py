"""An op's definition: its signature, and the rules that `define_op` was given."""

import inspect
import pkgutil
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeAlias

from phikernels.core import lists
from phikernels.core.dtypes import DType
from phikernels.core.geometry import Geometry
from phikernels.core.metas import Meta
from phikernels.errors import InvalidArgumentError, suggest

Attrs: TypeAlias = dict[str, Any]
# For each input or output: a Meta, a list of Metas, or None.
Metas: TypeAlias = tuple[Any, ...]
# A call's tensor arguments and attributes.
Sample: TypeAlias = tuple[Sequence[Any], Mapping[str, Any]]
Samples: TypeAlias = Callable[[DType], Iterable[Sample]]
Workloads: TypeAlias = Callable[[DType], Iterable[tuple[str, Sample]]]

REQUIRED = inspect.Parameter.empty
# `phi.concat` is another name for the built-in op `concat`.
BUILT_IN_PREFIX = "phi."
# Among a call's attributes, the names of the outputs that its caller does without. No op's attribute has this name.
UNNEEDED = "unneeded outputs"
SINGLE_OUTPUTS = frozenset({Meta, type(None)})


@dataclass(frozen=True)
class Annotations:
    """What the annotations of an op's function declare."""

    list_inputs: frozenset[str]
    list_outputs: frozenset[str]
    # Inputs that default to None, or whose annotation allows it.
    optional_inputs: frozenset[str]
    # For each attribute of one of PHI's types, the function from its name and value to its canonical form.
    converters: Mapping[str, Callable[[str, Any], Any]]
    place_attribute: str | None
    # Each attribute's evaluated annotation, without any `| None`, and whether it allows None.
    attribute_types: Mapping[str, tuple[Any, bool]]


@dataclass(eq=False, kw_only=True)
class Op:
    """See `define_op` for the meaning of each rule. `function` is what users call, and `body` infers the outputs."""

    name: str
    body: Callable[..., Any]
    function: Callable[..., Any]
    outputs: tuple[str, ...]
    annotations: Annotations
    key: str | None
    grad: str | None
    normalize: Callable[..., Mapping[str, Any]] | None
    bounds: Callable[..., Mapping[str, range]] | None
    validate: Callable[..., None] | None
    samples: Samples | str | None
    workloads: Workloads | str | None
    mutates: tuple[str, ...]
    views: Mapping[str, str]
    structure: Mapping[str, str]
    geometry: Callable[..., Geometry] | None
    rulebooks: frozenset[str]
    shape_only: Collection[str] | Callable[..., Collection[str]]
    per_entry: Mapping[str, str] | None
    known_as: tuple[str, ...]
    columnwise: frozenset[str]
    implied: Mapping[str, Any]
    grad_only: frozenset[str]
    autocast: str
    tolerance: Mapping[DType | None, float]
    random: bool
    flops: Callable[..., int | dict[str, int]] | None
    plugin: str | None = field(repr=False)
    is_built_in: bool = False
    # Whether it is in a namespace of `register_namespace`, and so was defined when it was first named.
    is_on_demand: bool = False

    @cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.body)

    @cached_property
    def inputs(self) -> tuple[str, ...]:
        """The names of the tensor arguments."""
        return tuple(name for name, p in self.signature.parameters.items() if p.kind is not p.KEYWORD_ONLY)

    @cached_property
    def omissible_inputs(self) -> frozenset[str]:
        """The tensor arguments that a call may leave out."""
        return frozenset(name for name in self.inputs if self.signature.parameters[name].default is not REQUIRED)

    @cached_property
    def required_positions(self) -> tuple[int, ...]:
        """The positions of the tensor arguments that may not be None."""
        return tuple(at for at, name in enumerate(self.inputs) if name not in self.annotations.optional_inputs)

    @cached_property
    def defaults(self) -> Attrs:
        """Every attribute, with its default or `REQUIRED`."""
        return {name: p.default for name, p in self.signature.parameters.items() if p.kind is p.KEYWORD_ONLY}

    @cached_property
    def attribute_names(self) -> frozenset[str]:
        """The keywords that a call may have beside the inputs."""
        return frozenset({*self.defaults, UNNEEDED})

    @cached_property
    def key_position(self) -> int:
        return self.inputs.index(self.key) if self.key else 0

    def bind(self, arguments: Sequence[Any], keywords: Attrs) -> tuple[tuple[Any, ...], Attrs]:
        """Return one value for each tensor argument, and the attributes that were given."""
        if len(arguments) > len(self.inputs):
            attributes = f"; give {', '.join(self.defaults)} by keyword" if self.defaults else ""
            raise InvalidArgumentError(
                f"takes the tensors ({', '.join(self.inputs)}), got {len(arguments)} positional arguments{attributes}"
            )
        attrs, tensors = dict(keywords), list(arguments)
        for name in self.inputs[len(arguments) :]:
            if name not in attrs and name not in self.omissible_inputs:
                raise InvalidArgumentError(f"the tensor argument {name} is missing")
            tensors.append(attrs.pop(name, None))
        for name in attrs:
            if name in self.inputs:
                raise InvalidArgumentError(f"{name} is given twice")
            if name not in self.attribute_names:
                hint = suggest(name, self.defaults) if self.defaults else "the op has none"
                raise InvalidArgumentError(f"unknown attribute {name!r}; {hint}")
        return tuple(tensors), attrs

    def canonical(self, metas: Metas, given: Attrs) -> Attrs:
        """Return every attribute, in the form that kernels see."""
        attrs = self.defaults | given
        attrs.pop(UNNEEDED, None)
        for name, value in attrs.items():
            if value is REQUIRED:
                raise InvalidArgumentError(f"the attribute {name} is missing")
        for name, convert in self.annotations.converters.items():
            attrs[name] = convert(name, attrs[name])
        if self.normalize:
            changed = self.normalize(*metas, **attrs)
            if not isinstance(changed, (dict, Mapping)) or not changed.keys() <= attrs.keys():
                raise InvalidArgumentError(
                    f"its normalize must return a dict of some of {tuple(attrs)}, got {changed!r}"
                )
            attrs.update(changed)
        return attrs

    def infer(self, metas: Metas, attrs: Attrs) -> Metas:
        """Return each output's metadata, from canonical attributes."""
        inferred, listed = self.body(*metas, **attrs), self.annotations.list_outputs
        is_one = not isinstance(inferred, (tuple, list)) or (len(self.outputs) == 1 and listed)
        outputs = (inferred,) if is_one else tuple(inferred)
        if len(outputs) == len(self.outputs):
            if not listed and SINGLE_OUTPUTS.issuperset(map(type, outputs)):
                return outputs
            outputs = tuple(list(each) if listed and type(each) is tuple else each for each in outputs)
            if all(_is_metas(each, name in listed) for name, each in zip(self.outputs, outputs, strict=True)):
                return outputs
        raise InvalidArgumentError(
            f"its definition must return a Meta or None for each of {self.outputs}, or a list of Metas where its "
            f"return annotation says `list[phi.Meta]`; got {inferred!r}"
        )

    def ranges(self, metas: Metas, attrs: Attrs) -> Mapping[str, range]:
        """Return the valid values of each index argument."""
        ranges = self.bounds(*metas, **attrs) if self.bounds else {}
        for name, valid in ranges.items() if isinstance(ranges, (dict, Mapping)) else [("", None)]:
            if name not in self.inputs or type(valid) is not range or valid.step != 1:
                raise InvalidArgumentError(f"its bounds must map some of {self.inputs} to a range, got {ranges!r}")
        return ranges

    def shape_only_inputs(self, attrs: Attrs) -> frozenset[str]:
        """Return the inputs whose values no kernel reads in a call with these attributes."""
        taken = {name: attrs.get(name, default) for name, default in self.defaults.items()}
        unread = hashable_unread(self.shape_only(**taken) if callable(self.shape_only) else self.shape_only)
        return unread_inputs(unread, set(self.outputs).difference(attrs.get(UNNEEDED, ())))

    def is_rulebook(self, name: str, meta: Any) -> bool:
        """Say whether an output with this inferred Meta may be a Rulebook. Any other Meta is an ordinary tensor's."""
        is_table = isinstance(meta, Meta) and meta.dtype == "int32" and meta.ndim == 2 and meta.shape[1] is None
        return name in self.rulebooks and is_table

    def sample_calls(self, dtype: DType) -> Iterable[Sample]:
        samples = _imported(self.samples)
        return samples(dtype) if samples else ()

    def workload_calls(self, dtype: DType) -> Iterable[tuple[str, Sample]] | None:
        """Return the named calls to time, if the op has any."""
        workloads = _imported(self.workloads)
        return workloads(dtype) if workloads else None


def hashable_unread(unread: Collection[str]) -> tuple[Any, ...]:
    """Return what a `shape_only` rule gave as names, or for an input that some outputs read, a pair with theirs."""
    if isinstance(unread, (dict, Mapping)):
        return tuple(zip(unread, map(tuple, unread.values()), strict=True))
    return (unread,) if isinstance(unread, str) else tuple(unread)


def unread_inputs(unread: tuple[Any, ...], needed: Collection[str]) -> frozenset[str]:
    rows = [(each, ()) if isinstance(each, str) else each for each in unread]
    return frozenset(name for name, readers in rows if set(readers).isdisjoint(needed))


def _imported(rule: Callable[..., Any] | str | None) -> Any:
    return pkgutil.resolve_name(rule) if isinstance(rule, str) else rule


def _is_metas(inferred: Any, is_list: bool) -> bool:
    if inferred is not None and isinstance(inferred, list) != is_list:
        return False
    return all(isinstance(meta, Meta) for meta in lists.members(inferred))
