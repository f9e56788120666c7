"""`phikernels explain`."""

import click
import numpy as np

import phikernels as phi
from phikernels.cli.output import say
from phikernels.core.dtypes import DType, as_dtype
from phikernels.core.layouts import as_layout
from phikernels.dispatcher import settings
from phikernels.dispatcher.candidates import Key
from phikernels.dispatcher.resolution import resolve_key
from phikernels.registry import discovery
from phikernels.registry.places import as_place


@click.command()
@click.argument("name", metavar="OP")
@click.option("--place", default="cpu", metavar="PLACE", help="Where the inputs are: cpu (the default), gpu, gpu:1.")
@click.option("--layout", metavar="LAYOUT", help="By default dense, or else a layout that the op takes.")
@click.option("--dtype", metavar="DTYPE", help="By default float32, or else a dtype that the op takes.")
def command(name: str, place: str, layout: str | None, dtype: str | None) -> None:
    """Say which kernel serves a call, and why the others lose.

    Nothing runs, so the device need not be present. PHIKERNELS_BACKENDS and PHIKERNELS_FALLBACK apply.
    """
    op = discovery.find_op(name)
    offered = [kernel.key for kernel in phi.kernels(name, layout=layout, dtype=dtype) or phi.kernels(name)]
    call_layout = _usual_layout(offered) if layout is None else as_layout(layout)
    if call_layout is phi.Layout.ANY:
        call_layout = phi.Layout.DENSE
    call_dtype = _usual_dtype(phi.kernels(name, layout=call_layout)) if dtype is None else as_dtype(dtype)
    decision = resolve_key(Key(op, as_place(place), call_layout, call_dtype), settings.current())
    say(str(decision))
    if decision.kernel and decision.kernel.supports:
        say((f"{decision.kernel.key.backend} may decline some arguments; phikernels.explain(...) takes those.", "dim"))


def _usual_layout(offered: list[phi.KernelKey]) -> phi.Layout:
    layouts = [key.layout for key in offered]
    return layouts[0] if layouts and {phi.Layout.ANY, phi.Layout.DENSE}.isdisjoint(layouts) else phi.Layout.DENSE


def _usual_dtype(kernels: list[phi.Kernel]) -> DType:
    dtypes, usual = [kernel.key.dtype for kernel in kernels], np.dtype(np.float32)
    return dtypes[0] if dtypes and usual not in dtypes else usual
