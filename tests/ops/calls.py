"""Valid calls of every built-in op, made from the op's own inputs in `phikernels.testing.samples`.

A gradient op has none of its own. Its calls are those that its forward op's pullback makes.
"""

import copy
import functools
import importlib
import itertools
from dataclasses import dataclass, replace

import numpy as np
from hypothesis import strategies as st
from ops.support import FLOATS, on_reference, tensors_in

import phikernels as phi
from phikernels.core import lists
from phikernels.core.dtypes import is_floating
from phikernels.dispatcher.calls import as_tuple
from phikernels.registry.discovery import find_op
from phikernels.registry.links import Role, link_of
from phikernels.registry.tables import registry
from phikernels.testing import Nondifferentiable
from phikernels.testing.samples.draws import RandomDraws

BUILT_IN = {name: op for name, op in sorted(registry.ops.items()) if op.is_built_in}
EVERY_OP = list(BUILT_IN)
DIFFERENTIABLE = [name for name, op in BUILT_IN.items() if op.grad]
WITH_SAMPLES = [name for name, op in BUILT_IN.items() if op.samples]
# The sweeps run a call many times, so they leave the samples with more elements than this to the conformance kit.
SMALL = 1000


def forward_ops():
    """Map each gradient op to its forward op. Gradient ops may form a cycle, so it is the one nearest the samples."""
    found = {}
    for name in WITH_SAMPLES:
        while (backward := BUILT_IN[name].grad) and (backward := find_op(backward).name) not in (*WITH_SAMPLES, *found):
            found[backward], name = name, backward
    return found


FORWARD = forward_ops()


@dataclass(frozen=True)
class Call:
    op: str
    # For each input: an array or a Tensor, a list of them, or None.
    tensors: dict
    attrs: dict

    @classmethod
    def of(cls, op, sample):
        tensors, attrs = find_op(op).bind(sample[0], dict(sample[1]))
        return cls(op, dict(zip(find_op(op).inputs, tensors, strict=True)), attrs)

    def run(self):
        """An op that writes in place gets copies, so that the call can be repeated."""
        return self.repeatable().run_in_place()

    def run_in_place(self):
        return phi.dispatch(self.op, *self.tensors.values(), **self.attrs)

    def vjp(self):
        return phi.vjp(self.op, *self.repeatable().tensors.values(), **self.attrs)

    def infer(self):
        return as_tuple(phi.infer(self.op, *self.tensors.values(), **self.attrs))

    def repeatable(self):
        return replace(self, tensors=copy.deepcopy(self.tensors)) if find_op(self.op).mutates else self

    def with_argument(self, name, value):
        if name in self.tensors:
            return replace(self, tensors=self.tensors | {name: value})
        return replace(self, attrs=self.attrs | {name: value})

    def map_tensors(self, change):
        return replace(self, tensors={name: lists.mapped(change, value) for name, value in self.tensors.items()})

    def sizes(self):
        return [phi.tensor(value).data.size for value in tensors_in(tuple(self.tensors.values()))]


def rule_of(op, suffix):
    """Return the function `<op>_<suffix>` that stands beside an op's samples, or None."""
    return getattr(importlib.import_module(find_op(op).samples.partition(":")[0]), f"{op}_{suffix}", None)


@functools.cache
def dtypes_of(op):
    """Return the usual dtypes that the op has kernels for, and for which its forward op has too."""
    served = {kernel.key.dtype.name for kernel in phi.kernels(op) if kernel.key.backend in ("reference", "composite")}
    usual = dtypes_of(FORWARD[op]) if op in FORWARD else (*FLOATS, "int32", "int64")
    return tuple(dtype for dtype in usual if dtype in served)


@functools.cache
def small_samples(op, dtype, differentiable):
    samples = find_op(op).sample_calls(dtype)
    calls = [Call.of(op, each) for each in samples if not (differentiable and isinstance(each, Nondifferentiable))]
    return [call for call in calls if max(call.sizes(), default=0) <= SMALL]


def random_call(op, draws):
    if op in FORWARD:
        calls = (gradient_call(random_call(FORWARD[op], draws), draws) for _ in range(100))
        return next(filter(None, calls))
    if at_random := rule_of(op, "at_random"):
        return Call.of(op, at_random(draws))
    call = draws.pick.choice(small_samples(op, draws.dtype, draws.style == "smooth"))
    ways = itertools.chain([draws.features], itertools.repeat(draws.values))

    def refilled(value):
        old = phi.tensor(value)
        is_values = old.dtype == draws.dtype and is_floating(old.dtype)
        return old.with_values(next(ways)(*old.data.shape)) if is_values else value

    return call.map_tensors(refilled)


def upstream_gradients(op, outputs, draw):
    """Return `draw(*shape)` for each differentiable output, by name."""
    definition = find_op(op)
    named = dict(zip(definition.outputs, as_tuple(outputs), strict=True))
    return {
        name: lists.mapped(lambda out: np.asarray(draw(*out.data.shape), out.dtype), named[name])
        for name in link_of(definition).differentiable
    }


def gradient_call(call, draws):
    """Return the call of the gradient op on reference's results, or None if the forward call keeps too little."""
    forward = find_op(call.op)
    backward, sources, _ = link_of(forward)
    with on_reference():
        outputs = as_tuple(call.run())
    found = {
        Role.INPUT: call.tensors,
        Role.OUTPUT: dict(zip(forward.outputs, outputs, strict=True)),
        Role.GRADIENT: upstream_gradients(call.op, outputs, draws.values),
    }
    tensors = {name: found[role][source] for name, (role, source) in zip(backward.inputs, sources, strict=True)}
    attrs = {name: value for name, value in (forward.defaults | call.attrs).items() if name in backward.defaults}
    derived = Call(backward.name, tensors, attrs)
    try:
        derived.infer()
    except phi.InvalidArgumentError:
        if all(value is not None for value in tensors.values()):
            raise
        return None
    return derived


def usual_dtype(op):
    return "float32" if "float32" in dtypes_of(op) else dtypes_of(op)[0]


def seeded_calls(op, count, dtype=None, style="coarse"):
    """Yield calls in which no tensor is empty."""
    dtype = np.dtype(dtype or usual_dtype(op))
    calls = (random_call(op, RandomDraws(dtype, seed, style)) for seed in range(100 * count))
    return itertools.islice((call for call in calls if all(call.sizes())), count)


@st.composite
def calls_of(choose, op, dtypes=None, styles=("coarse", "special")):
    dtype, style = choose(st.sampled_from(dtypes or dtypes_of(op))), choose(st.sampled_from(styles))
    seed = choose(st.randoms(use_true_random=True)).getrandbits(32)
    return random_call(op, RandomDraws(np.dtype(dtype), seed, style))


def large_calls(op, scale, dtype=None):
    """Return the op's workloads, with `scale` times their rows."""
    return [Call.of(op, sample) for _, sample in rule_of(op, "workloads")(np.dtype(dtype or usual_dtype(op)), scale)]


def with_gradients(call):
    """Run a call, and return its outputs followed by its gradients."""
    if call.op not in DIFFERENTIABLE:
        return as_tuple(call.run())
    outputs, pullback = call.vjp()
    upstream = upstream_gradients(call.op, outputs, lambda *shape: np.random.default_rng(0).random(shape, np.float32))
    return (*as_tuple(outputs), *pullback(*upstream.values()))
