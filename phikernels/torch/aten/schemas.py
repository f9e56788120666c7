"""Reads the schema of one of torch's operators, and converts its attributes between torch's types and ours."""

import functools
import keyword
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch

from phikernels.core import lists
from phikernels.core.devices import Place
from phikernels.torch import internals
from phikernels.torch.memory.crossing import phi_dtype, torch_dtype

# A call's arguments as torch has them, by name, with the defaults filled in.
Named: TypeAlias = dict[str, Any]

# A schema gives the default of an enumeration as its number.
ENUMERATED = {
    ("ScalarType", 4): torch.int64,
    ("MemoryFormat", 0): torch.contiguous_format,
    ("Layout", 0): torch.strided,
}
# The batch norms update these in place, although their schemas do not say so.
STATISTICS = ("running_mean", "running_var")
# Tensors that choose between the operands, and so take no part in type promotion or in the kernel's key.
CHOOSERS = ("condition", "mask")

overloads = functools.cache(internals.aten_overloads)


class Argument(NamedTuple):
    name: str
    torch_name: str
    # The type of the value, or of each member of a list, as in "Tensor", "int" or "ScalarType".
    kind: str
    is_list: bool
    is_optional: bool
    has_default: bool
    default: Any
    is_keyword_only: bool
    is_written: bool
    is_out: bool
    # Results that have a mark in common with it share its memory.
    marks: frozenset[str]


def _argument(given: Any) -> Argument:
    spelling, alias = str(given.real_type), given.alias_info
    kind, has_default = spelling.rpartition("[")[2].rstrip("]"), given.has_default_value()
    default = given.default_value if has_default else None
    return Argument(
        given.name + "_" * keyword.iskeyword(given.name),
        given.name,
        kind,
        "List[" in spelling,
        spelling.startswith("Optional["),
        has_default,
        ENUMERATED.get((kind, default), default) if isinstance(default, int) else default,
        given.kwarg_only,
        bool(alias and alias.is_write),
        given.is_out,
        frozenset(alias.before_set if alias else ()),
    )


class Operator:
    """One overload of one of torch's operators."""

    def __init__(self, overload: internals.Overload) -> None:
        self.overload, self.schema = overload, internals.schema_of(overload)
        self.name, self.tags = str(overload).removesuffix(".default"), {tag.name for tag in overload.tags}
        self.base: str = overload.overloadpacket.__name__
        self.arguments = [_argument(each) for each in self.schema.arguments]
        self.results = [_argument(each) for each in self.schema.returns]
        self.names = [each.name for each in self.arguments]
        self.inputs = [each for each in self.arguments if each.kind == "Tensor"]
        self.attributes = [each for each in self.arguments if each.kind != "Tensor"]
        self.declared_writes = tuple(each.name for each in self.inputs if each.is_written)
        is_reader = any(word in self.base for word in ("backward", "functional", "no_training", "no_update"))
        updated = (name for name in STATISTICS if name in self.names and not is_reader)
        self.writes = tuple(dict.fromkeys([*self.declared_writes, *updated]))
        self.key = next((each.name for each in self.inputs if each.name not in CHOOSERS), None)
        self.is_random = "nondeterministic_seeded" in self.tags
        # For each result, the argument that it returns after writing it, or None.
        self.returned = [
            next((each.name for each in self.inputs if result.is_written and each.marks & result.marks), None)
            for result in self.results
        ]

    @functools.cached_property
    def is_composite(self) -> bool:
        """Whether torch turns it into other operators before autograd, which has no derivative for it."""
        return self.has_kernel("CompositeImplicitAutograd") and not self.has_kernel("CPU")

    @functools.cached_property
    def is_view(self) -> bool:
        """Whether it changes only how memory is seen."""
        unmarked = ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "set_", "lift")
        return bool(self.overload.is_view) or "inplace_view" in self.tags or self.base in unmarked

    @functools.cached_property
    def is_structural(self) -> bool:
        """Whether it is a view, a copy or a question about sizes, for which no kernel is ever asked."""
        copies = ("copy_", "_to_copy", "clone", "_local_scalar_dense", "_copy_from", "_pin_memory")
        questions = ("is_set_to", "is_same_size", "is_pinned", "_has_same_storage_numel", "dense_dim", "sparse_dim")
        allocates = self.base.startswith(("empty", "_new_zeros")) or (self.key and "pin_memory" in self.names)
        return self.is_view or "view_copy" in self.tags or self.base in (*copies, *questions) or bool(allocates)

    @functools.cached_property
    def is_factory(self) -> bool:
        """Whether it makes or fills a tensor without reading one. It needs no kernel, but may have one."""
        fills = self.base in ("fill_", "zero_") or (self.is_random and self.base.endswith("_"))
        return all(each.is_out for each in self.inputs) or (fills and (len(self.inputs) == 1 or not self.is_random))

    @functools.cached_property
    def functional(self) -> "Operator | None":
        """For an in-place or `out=` operator, the one that returns the same values in new tensors."""
        if not self.declared_writes:
            return None
        wanted = [(each.name, each.kind, each.is_list) for each in self.arguments if not each.is_out]
        for found in overloads_by_base().get(self.base.removesuffix("_"), ()):
            other = operator_for(found)
            is_alike = [(each.name, each.kind, each.is_list) for each in other.arguments] == wanted
            if is_alike and not other.writes and len(other.results) == len(self.declared_writes):
                return other
        return None

    def has_kernel(self, key: str) -> bool:
        return internals.has_kernel(self.overload, key)

    def bind(self, args: Sequence[Any], kwargs: Named) -> Named:
        named = dict(zip(self.names, args, strict=False))
        for each in self.arguments[len(args) :]:
            named[each.name] = kwargs.get(each.torch_name, each.default)
        return named

    def unbind(self, named: Named) -> tuple[list[Any], Named]:
        """Leave out keywords that have their defaults, which torch's Python decompositions do not always take."""
        args = [named[each.name] for each in self.arguments if not each.is_keyword_only]
        keywords = (each for each in self.arguments if each.is_keyword_only)
        return args, {
            each.torch_name: named[each.name]
            for each in keywords
            if not each.has_default or named[each.name] is not each.default
        }

    def call(self, named: Named, function: Any = None) -> Any:
        """Call the operator, or a function that has its signature."""
        if (numbers := self.numbers(named)) and not internals.takes_numbers(self.overload):
            dtype = internals.common_dtype(*self.tensors(named), *numbers.values())
            named = named | {name: torch.tensor(each, dtype=dtype, device="cpu") for name, each in numbers.items()}
        args, kwargs = self.unbind(named)
        return (function or self.overload)(*args, **kwargs)

    def numbers(self, named: Named) -> Named:
        """Return the Python numbers that stand for tensors."""
        return {
            each.name: named[each.name] for each in self.inputs if isinstance(named[each.name], int | float | complex)
        }

    def tensors(self, named: Named, names: Sequence[str] | None = None) -> list[torch.Tensor]:
        """Return the tensors in the named inputs, by default in all."""
        values = [named[each.name] for each in self.inputs if names is None or each.name in names]
        return [member for value in values for member in lists.members(value) if isinstance(member, torch.Tensor)]

    def mapped(self, change: Callable[[Any], Any], named: Named) -> Named:
        """Return the arguments with `change` applied to each tensor, and to each number that stands for one."""
        return named | {each.name: lists.mapped(change, named[each.name]) for each in self.inputs}

    def unpack(self, returned: Any) -> list[Any]:
        """Return one entry for each result of what the operator returned."""
        results = [returned] if len(self.results) == 1 else list(returned or ())
        return [list(each) if isinstance(each, tuple) else each for each in results]

    def pack(self, results: Sequence[Any], named: Named) -> Any:
        """Do the opposite, and return written arguments themselves."""
        results = [named[name] if name else each for name, each in zip(self.returned, results, strict=False)]
        return results[0] if len(results) == 1 else tuple(results) or None


# Operators are compared by identity, so none may be made twice.
operator_for = functools.cache(Operator)


@functools.cache
def overloads_by_base() -> dict[str, list[internals.Overload]]:
    found: dict[str, list[internals.Overload]] = {}
    for name, overload in overloads().items():
        found.setdefault(name.split(".")[1], []).append(overload)
    return found


def attribute_for_kernel(value: Any) -> Any:
    """Convert one of torch's attributes to a value that needs no torch."""
    if isinstance(value, list | tuple):
        return tuple(value)
    if isinstance(value, torch.dtype):
        return phi_dtype(value)
    return str(value).removeprefix("torch.") if isinstance(value, torch.layout | torch.memory_format) else value


def attribute_for_torch(argument: Argument, value: Any) -> Any:
    if value is None or isinstance(value, Place):
        return None
    if argument.kind == "ScalarType":
        return torch_dtype(value)
    return getattr(torch, value) if argument.kind in ("Layout", "MemoryFormat") else value
