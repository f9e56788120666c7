"""Takes an operator's samples from torch's OpInfos, by running theirs and keeping the calls that reach it."""

import contextlib
import functools
import itertools
import re
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from phikernels.core import lists
from phikernels.core.dtypes import DType
from phikernels.registry.schema import Sample
from phikernels.torch import internals
from phikernels.torch.aten import inference, interception, keys, operands, routes, schemas
from phikernels.torch.aten.schemas import Named, Operator
from phikernels.torch.memory import crossing

MOST_SAMPLES = 60
# How many of an OpInfo's samples may miss the operator, if their names match, and if they share a word.
PATIENCE, LEAST_PATIENCE = 40, 8
OTHER_WORDS = {"upsample": "interpolate", "sampler": "sample"}
# What sets the name of an operator apart from that of the function that calls it.
AFFIXES = re.compile(
    r"^_+|_+$|native_|_backward.*|_forward.*|_with_indices|_dense|olution|_for_cpu|flash_|[123]d|foreach_"
)


def samples(operator: Operator, dtype: DType) -> Iterator[Sample]:
    """Yield calls whose key has this dtype, as kernels get them from a model."""

    def array(tensor: torch.Tensor) -> Any:
        return crossing.to_phi(tensor, "a sample").data.copy()

    for named in _calls(operator, crossing.torch_dtype(dtype)):
        yield [lists.mapped(array, named[each.name]) for each in operator.inputs], operands.attributes(operator, named)


@functools.cache
def _calls(operator: Operator, dtype: torch.dtype) -> list[Named]:
    # The samples seed torch's generator.
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"), torch.device("cpu"):
        stem = AFFIXES.sub("", operator.base)
        words = {OTHER_WORDS.get(each, each) for each in stem.split("_")}
        infos = [each for each in internals.op_infos() if each.supports_dtype(dtype, "cpu")]
        alike = [each for each in infos if stem in _stems(each)]
        near = [each for each in infos if any(words.intersection(name.split("_")) for name in _stems(each))]
        found = [call for info in alike for call in _reaching(operator, info, dtype, PATIENCE)]
        found += _with_numbers(operator, dtype)
        reached = (call for info in near for call in _reaching(operator, info, dtype, LEAST_PATIENCE))
        found = found or list(itertools.islice(reached, MOST_SAMPLES))
        return found[:: -(-len(found) // MOST_SAMPLES) or 1]


def _stems(info: Any) -> set[str]:
    names = (info.name.removesuffix(".default"), info.aten_name or "", info.aten_backward_name or "")
    return {AFFIXES.sub("", name.rpartition(".")[2]) for name in names}


def _with_numbers(operator: Operator, dtype: torch.dtype) -> Iterator[Named]:
    """OpInfos seldom pass numbers, so `mul.Scalar` gets the calls of `mul.Tensor`, with one element for the tensor."""
    numbers = {each.name for each in operator.attributes if each.kind == "number"}
    for other in map(schemas.operator_for, schemas.overloads_by_base()[operator.base]):
        names = numbers.intersection(each.name for each in other.inputs)
        if names and other.names == operator.names and len(other.inputs) == len(operator.inputs) + len(names):
            for call in _calls(other, dtype):
                if all(call[name] is not None and call[name].numel() for name in names):
                    changed = call | {name: call[name].flatten()[0].item() for name in names}
                    yield from filter(None, [_as_call_of(operator, operator.functional or operator, changed, dtype)])


def _reaching(operator: Operator, info: Any, dtype: torch.dtype, patience: int) -> Iterator[Named]:
    """Yield the calls that an OpInfo's samples make of the operator, or of one that it serves or is served by."""
    source, caught, has_reached = operator.functional or operator, [], False
    callers = routes.callers_of(source)

    def catch(called: Operator, named: Named, in_torch: Any) -> Any:
        with keys.plainly():
            if called in callers and (call := _as_call_of(operator, source, named, dtype)):
                caught.append(call)
        raise operands.Declined

    has_gradient = "backward" in operator.base and dtype in info.supported_backward_dtypes("cpu")
    # An OpInfo may fail to make its samples or to run them, as torch's own tests know.
    with contextlib.suppress(Exception):
        for count, sample in enumerate(info.sample_inputs("cpu", dtype, requires_grad=has_gradient)):
            with contextlib.suppress(Exception), interception.intercepting(callers, catch):
                returned = info(sample.input, *sample.args, **sample.kwargs)
                for result in returned if isinstance(returned, list | tuple) else [returned]:
                    if has_gradient and result.requires_grad:
                        result.backward(torch.randn_like(result), retain_graph=True)
            has_reached = has_reached or bool(caught)
            yield from caught
            caught.clear()
            if not has_reached and count + 1 >= patience:
                return


def _as_call_of(operator: Operator, source: Operator, named: Named, dtype: torch.dtype) -> Named | None:
    """Copy a call of `source`, with any destinations that `operator` needs. None if no kernel would get it."""
    given = {name: named[name] for name in source.names}
    if given.get("dropout_p") or isinstance(results := inference.expected(source, inference.outline(given)), str):
        return None
    outs = [each.name for each in operator.inputs if each.is_out and operator is not source]
    given |= {
        name: lists.mapped(lambda s: s.empty("cpu").zero_(), specs) for name, specs in zip(outs, results, strict=False)
    }
    given = operands.prepared(operator, {name: given[name] for name in operator.names})
    if isinstance(inference.expected(operator, inference.outline(given)), str) or operands.mixed_input(operator, given):
        return None
    if any(each.dtype != dtype for each in operator.tensors(given, [operator.key or ""])):
        return None
    if operator is not source and not outs and lists.members(results[0])[0].shape != operator.tensors(given)[0].shape:
        return None
    return operator.mapped(lambda each: each.detach().clone(), given)
