"""`phikernels explain`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import click
import numpy as np

import phikernels as phi
from phikernels.cli.catalogue import key_record
from phikernels.cli.output import print_json, say
from phikernels.cli.shapes import attr_option, described_call, shape_option
from phikernels.core import lists
from phikernels.core.dtypes import DType, as_dtype
from phikernels.core.layouts import as_layout
from phikernels.dispatcher import settings
from phikernels.dispatcher.analysis import Analysis, analyse
from phikernels.dispatcher.candidates import Key
from phikernels.dispatcher.explanations import Explanation
from phikernels.dispatcher.resolution import resolve, resolve_key
from phikernels.registry import discovery
from phikernels.registry.entries import qualified_name
from phikernels.registry.places import as_place
from phikernels.tensors.forms import Form


@click.command()
@click.argument("name", metavar="OP")
@click.option("--place", metavar="PLACE", help="Where the inputs are: cpu (the default), gpu, gpu:1.")
@click.option("--layout", metavar="LAYOUT", help="By default dense, or else a layout that the op takes.")
@click.option("--dtype", metavar="DTYPE", help="By default float32, or else a dtype that the op takes.")
@shape_option
@attr_option
@click.option("--strict", is_flag=True, help="Exit with status 1 if no kernel can serve the call.")
@click.option("--json", "as_json", is_flag=True, help="Print the decision as one object.")
def command(
    name: str,
    place: str | None,
    layout: str | None,
    dtype: str | None,
    shapes: Sequence[str],
    attrs: Sequence[str],
    strict: bool,
    as_json: bool,
) -> None:
    """Say which kernel serves a call, and why the others lose.

    Nothing runs, so the device need not be present. The PHIKERNELS_ variables apply. With --shape, kernels are asked
    whether they decline the call, and a tuned choice can match it.
    """
    op, current = discovery.find_op(name), settings.current()
    offered = [kernel.key for kernel in phi.kernels(op.name, layout=layout, dtype=dtype) or phi.kernels(op.name)]
    call_layout = _usual_layout(offered) if layout is None else as_layout(layout)
    if call_layout is phi.Layout.ANY:
        call_layout = phi.Layout.DENSE
    call_dtype = _usual_dtype(phi.kernels(op.name, layout=call_layout)) if dtype is None else as_dtype(dtype)
    if shapes or attrs:
        analysis = analyse(op, *described_call(op, shapes, attrs, call_dtype, call_layout))
        decision = resolve(analysis if place is None else _moved(analysis, as_place(place)), current)
    else:
        decision = resolve_key(Key(op, as_place(place or "cpu"), call_layout, call_dtype), current)
    if as_json:
        print_json(_record(decision))
    else:
        say(str(decision))
        if not (shapes or attrs) and decision.kernel and decision.kernel.supports:
            say((f"{decision.kernel.label} may decline some arguments; give --shape to ask it.", "dim"))
        if not (shapes or attrs) and current.tuned and op.name in current.tuned.ops:
            say((f"{current.tuned.path} has choices for {op.name}; give --shape to match them.", "dim"))
    click.get_current_context().exit(int(strict and decision.kernel is None))


def _usual_layout(offered: list[phi.KernelKey]) -> phi.Layout:
    layouts = [key.layout for key in offered]
    return layouts[0] if layouts and {phi.Layout.ANY, phi.Layout.DENSE}.isdisjoint(layouts) else phi.Layout.DENSE


def _usual_dtype(kernels: list[phi.Kernel]) -> DType:
    dtypes, usual = [kernel.key.dtype for kernel in kernels], np.dtype(np.float32)
    return dtypes[0] if dtypes and usual not in dtypes else usual


def _moved(analysis: Analysis, place: phi.Place) -> Analysis:
    forms = tuple(lists.mapped(lambda form: Form(form.meta, place, form.packed), each) for each in analysis.forms)
    name = analysis.op.annotations.place_attribute
    return replace(analysis, forms=forms, attrs=analysis.attrs | ({name: place} if name else {}))


def _record(decision: Explanation) -> dict[str, Any]:
    kernel = decision.kernel
    return {
        **{field: str(getattr(decision, field)) for field in ("op", "place", "layout", "dtype")},
        "kernel": kernel and key_record(kernel.key, kernel.variant) | {"function": qualified_name(kernel.function)},
        "runs_on": kernel and decision.runs_on,
        "fallback": decision.fallback,
        "chosen_by": decision.chosen_by,
        "transforms": [{field: str(value) for field, value in each._asdict().items()} for each in decision.transforms],
        "rejected": [each._asdict() | {"cause": each.cause.name.lower()} for each in decision.rejected],
    }
