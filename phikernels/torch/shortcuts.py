"""Lets a compiled graph choose between a gradient op and the forward op's shortcut each time that it runs.

The choice depends on the kernels and the options, which may change after the graph is compiled or cached. So the graph
holds the gradient op, with a note of the forward call among its attributes.
"""

from collections.abc import Sequence

import torch

from phikernels.core import lists
from phikernels.core.metas import Meta
from phikernels.dispatcher import settings
from phikernels.gradients import recipe_for
from phikernels.registry.discovery import find_op
from phikernels.registry.links import Role, Source
from phikernels.registry.schema import Attrs, Op
from phikernels.torch.grad import pullbacks
from phikernels.torch.memory import crossing, kernel_calls
from phikernels.torch.memory.operands import Operand, device_of
from phikernels.torch.operators import symbolic

NOTE = "gradient of"


def deferred(forward: Op, wanted: frozenset[str], attrs: Attrs) -> Attrs:
    """Return the note for a forward call whose canonical attributes are `attrs`."""
    return {NOTE: (forward.name, sorted(wanted), [(name, symbolic.as_size(value)) for name, value in attrs.items()])}


def run(op: Op, arguments: Sequence[Operand], attrs: Attrs, options: settings.Settings) -> list[Operand]:
    """Run a gradient op that has the note, or the shortcut. The gradients that are not wanted may hold anything."""
    attrs = dict(attrs)
    name, wanted, given = attrs.pop(NOTE)
    forward = find_op(name)
    recipe = recipe_for(forward, attrs)
    known = dict(zip(recipe.sources, arguments, strict=True))
    readable = {source for each, source in zip(op.inputs, recipe.sources, strict=True) if each not in recipe.shape_only}
    cheaper = None
    if all(Source(Role.INPUT, each) in known for each in forward.inputs):
        inputs = [known[Source(Role.INPUT, each)] for each in forward.inputs]
        with settings.using(options):
            cheaper = pullbacks.shortcut(forward, frozenset(wanted), inputs, dict(given), op, arguments)
    if cheaper is None or not all(source in readable and known[source] is not None for source in cheaper.sources):
        return kernel_calls.run(op, arguments, attrs, options)
    found = kernel_calls.run(cheaper.op, [known[source] for source in cheaper.sources], cheaper.attrs, options)
    device, named = device_of(arguments), dict(zip(cheaper.outputs, found, strict=True))

    def unused(meta: Meta) -> torch.Tensor:
        return torch.empty(meta.values.shape, dtype=crossing.torch_dtype(meta.dtype), device=device)

    inferred = zip(op.outputs, symbolic.infer(op, arguments, attrs), strict=True)
    return [lists.mapped(unused, meta) if named.get(each) is None else named[each] for each, meta in inferred]
