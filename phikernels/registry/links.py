"""Links an op to its gradient op, by the names of their parameters."""

import enum
from typing import NamedTuple

from phikernels.core.caches import cache
from phikernels.errors import InvalidArgumentError
from phikernels.registry.discovery import find_op
from phikernels.registry.schema import REQUIRED, Op
from phikernels.registry.tables import registry

# The gradient of the first output, whatever that is called.
FIRST_GRADIENT = "out_grad"


class Role(enum.Enum):
    INPUT = enum.auto()
    OUTPUT = enum.auto()
    GRADIENT = enum.auto()


class Source(NamedTuple):
    """Where a gradient op's argument comes from: the forward's input or output `name`, or that output's gradient."""

    role: Role
    name: str


class Link(NamedTuple):
    backward: Op
    # One for each input of the gradient op.
    sources: tuple[Source, ...]
    # The forward's outputs that have a gradient, in their order.
    differentiable: tuple[str, ...]


def link_of(forward: Op) -> Link:
    """Find an op's gradient op, and check that each of its parameters and outputs has a meaning."""
    return _link(registry.revision, forward)


@cache(1024)
def _link(revision: int, forward: Op) -> Link:
    if forward.grad is None:
        raise InvalidArgumentError(f"{forward.name} has no gradient")
    backward = find_op(forward.grad)
    known = sources_by_name(forward, backward.inputs)
    strays = [name for name in backward.inputs if name not in known]
    strays += [name for name, value in backward.defaults.items() if value is REQUIRED and name not in forward.defaults]
    if strays:
        raise InvalidArgumentError(
            f"{backward.name}: {strays[0]} is not an input, output or attribute of {forward.name}, "
            "nor out_grad or another output's gradient"
        )
    wanted = [f"{name}_grad" for name in forward.inputs]
    if not set(backward.outputs) <= set(wanted):
        raise InvalidArgumentError(f"{backward.name}: its outputs {backward.outputs} must be named from {wanted}")
    sources = tuple(known[name] for name in backward.inputs)
    taken = tuple(name for name in forward.outputs if Source(Role.GRADIENT, name) in sources)
    return Link(backward, sources, taken or forward.outputs[:1])


def sources_by_name(forward: Op, parameters: tuple[str, ...]) -> dict[str, Source]:
    """Return the meaning of every name that a gradient op with these parameters can use."""
    known = {f"{name}_grad": Source(Role.GRADIENT, name) for name in forward.outputs}
    known |= {name: Source(Role.OUTPUT, name) for name in forward.outputs}
    known |= {name: Source(Role.INPUT, name) for name in forward.inputs}
    others = [known[name] for name in parameters if name in known and name != FIRST_GRADIENT]
    gradients = [source.name for source in others if source.role is Role.GRADIENT]
    # A gradient op has an input called out_grad, so its own gradient op needs that name for the input.
    has_other_meaning = FIRST_GRADIENT in known and (
        forward.outputs[0] in gradients or (gradients and known[FIRST_GRADIENT].role is not Role.GRADIENT)
    )
    return known if has_other_meaning else known | {FIRST_GRADIENT: Source(Role.GRADIENT, forward.outputs[0])}
