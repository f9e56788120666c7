"""The options `--shape` and `--attr`, which describe a call on the command line."""

import ast
import contextlib
import math
import re
from collections.abc import Sequence
from typing import Any

import click
import numpy as np

from phikernels.core import lists
from phikernels.core.dtypes import DType, as_dtype
from phikernels.core.layouts import SPARSE, Layout, can_label
from phikernels.core.limits import require_within
from phikernels.core.metas import Meta
from phikernels.errors import InvalidArgumentError, suggest
from phikernels.registry.schema import REQUIRED, Attrs, Op

shape_option = click.option(
    "--shape",
    "shapes",
    metavar="SHAPE",
    multiple=True,
    help="One input, as [NAME=]1000x64[:DTYPE][:LAYOUT][:SITES or SEQUENCES]. Repeat it for each input.",
)
attr_option = click.option(
    "--attr", "attrs", metavar="NAME=VALUE", multiple=True, help="An attribute, such as axis=0. May be repeated."
)

EXTENTS = re.compile(r"\s*[\[(]?\s*(\d{1,18}(\s*[x,]\s*\d{1,18})*\s*,?)?\s*[\])]?\s*", re.IGNORECASE | re.ASCII)
LAYOUTS = {str(layout): layout for layout in Layout if layout is not Layout.ANY}


def described_call(
    op: Op, shapes: Sequence[str], attrs: Sequence[str], dtype: DType, layout: Layout = Layout.DENSE
) -> tuple[tuple[Any, ...], Attrs]:
    """Return a Meta, a list of Metas or None for each input, and the attributes.

    `layout` is the key argument's default. `dtype` is that of every input but the indices, which are int64.
    """
    by_name, given = _by_input(op, shapes), dict(map(_attribute, attrs))
    _, given = op.bind([None] * len(op.inputs), given)

    def metas(indices: Sequence[str]) -> tuple[Any, ...]:
        found = []
        for position, name in enumerate(op.inputs):
            default_layout = layout if position == op.key_position else Layout.DENSE
            each = [
                _meta(text, np.dtype(np.int64) if name in indices else dtype, default_layout) for text in by_name[name]
            ]
            found.append(None if not each else each if name in op.annotations.list_inputs else each[0])
        return tuple(found)

    first, indices = metas(()), []
    # If the call is wrong, the op says so when it is analysed.
    with contextlib.suppress(Exception):
        indices = list(op.ranges(first, op.canonical(first, given)))
    return metas(indices), given


def _by_input(op: Op, shapes: Sequence[str]) -> dict[str, list[str]]:
    """A shape with no name goes to the first input that has none. A list takes all that follow."""
    found: dict[str, list[str]] = {name: [] for name in op.inputs}
    for text in shapes:
        name, _, shape = text.rpartition("=")
        free = [each for each in op.inputs if not found[each] or each in op.annotations.list_inputs]
        name = name.strip() or next(iter(free), "")
        if name not in free:
            raise InvalidArgumentError(
                f"--shape {text}: {op.name} takes one shape for each of ({', '.join(op.inputs)})"
            )
        found[name].append(shape)
    for name in op.inputs:
        may_lack = name in op.annotations.optional_inputs or op.signature.parameters[name].default is not REQUIRED
        if not found[name] and not may_lack:
            raise InvalidArgumentError(f"{op.name} needs a --shape for {name} too")
    return found


def _meta(text: str, dtype: DType, layout: Layout) -> Meta:
    extents, *qualifiers = (part.strip().lower() for part in text.split(":"))
    if not EXTENTS.fullmatch(extents):
        raise InvalidArgumentError(f"--shape must look like 1000x64 or x=1000x64:float16, got {text!r}")
    shape, count = tuple(map(int, re.findall(r"\d+", extents))), None
    for word in qualifiers:
        if re.fullmatch(r"[0-9]{1,18}", word):
            count = int(word)
        elif word in LAYOUTS:
            layout = LAYOUTS[word]
        else:
            try:
                dtype = as_dtype(word)
            except InvalidArgumentError:
                hint = suggest(word, LAYOUTS)
                raise InvalidArgumentError(
                    f"--shape {text}: {word!r} is neither a dtype nor a layout; {hint}"
                ) from None
    if layout not in (*SPARSE, Layout.RAGGED):
        if count is not None or not can_label(layout, len(shape)):
            raise InvalidArgumentError(f"--shape {text}: layout {layout} does not go with these numbers")
        return Meta(shape, dtype, layout)
    noun, least = ("sites", 2) if layout in SPARSE else ("sequences", 1)
    if count is None or len(shape) < least:
        raise InvalidArgumentError(f"--shape {text}: a {layout} input needs its axes and its {noun}, as in 500x64:100")
    if layout is Layout.RAGGED:
        return Meta(shape, dtype, layout, sequences=[count])
    # Two axes are a matrix. With more, the last one of a COO tensor holds the channels.
    meta = Meta(shape, dtype, layout, nnz=count, sparse_dims=2 if len(shape) == 2 else None)
    require_within(f"--shape {text}: the number of sites", count, math.prod(shape[: meta.sparse_dims]))
    return meta


def _attribute(text: str) -> tuple[str, Any]:
    """Read the value as a Python literal, and failing that as text."""
    name, equals, value = (part.strip() for part in text.partition("="))
    if not equals:
        raise InvalidArgumentError(f"--attr must look like axis=0, got {text!r}")
    words = {"true": True, "false": False, "none": None, "inf": math.inf, "-inf": -math.inf, "nan": math.nan}
    try:
        return name, ast.literal_eval(value)
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        return name, words.get(value.lower(), value)


def summary(op: Op, metas: Sequence[Any]) -> str:
    return ", ".join(str(meta) for _, _, meta in lists.labelled(op.inputs, metas)) or "the given attributes"
