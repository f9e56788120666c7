"""Checks a NamedTuple that a launch passes against the C++ struct that receives it."""

import functools
import re

import numpy as np

POINTEES = {"int": "int32", "i64": "int64", "float": "float32", "double": "float64"}


class Packed(np.ndarray):
    """A struct's bytes, with the tuple that they came from."""

    given = None


def remembering_tuples(pack):
    def wrapped(value):
        packed = pack(value).view(Packed)
        packed.given = value
        return packed

    return wrapped


@functools.cache
def members_of(source, struct):
    """Return each data member's name, type, whether it is a pointer, and its length if it is an array."""
    body = re.search(rf"^struct {struct} {{\n(.*?)^}};", source, re.MULTILINE | re.DOTALL)[1]
    members = []
    for c_type, declarators in re.findall(r"^  (?:const )?(\w+)([ *][\w *,\[\]]+);", body, re.MULTILINE):
        for star, name, length in re.findall(r"(\*?) *(\w+)(?:\[(\d+)\])?", declarators):
            members.append((name, c_type, bool(star), int(length or 0)))
    return members


def check(source, struct, given):
    members = members_of(source, struct)
    names = tuple(name for name, *_ in members)
    fields = getattr(given, "_fields", "the items of a plain tuple")
    assert fields == names, f"{fields} were passed as {struct}, which has {names}"
    pointees = POINTEES | {"T": re.match(r"#define ELEMENT (\w+)", source)[1]}
    for value, (name, c_type, is_pointer, length) in zip(given, members, strict=True):
        problem = f"{struct}.{name} is {c_type}{'*' * is_pointer}, but was given"
        if is_pointer:
            found = getattr(value, "dtype", type(value))
            assert value is None or found == pointees.get(c_type, found), f"{problem} {found}"
        elif c_type in ("i64", "double"):
            items = value if length else [value]
            assert len(items) == max(length, 1), f"{problem} {value}"
            assert all(isinstance(item, int if c_type == "i64" else float) for item in items), f"{problem} {value}"
        else:
            check(source, c_type, value)
