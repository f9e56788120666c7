"""The route of a traced call: each op is an opaque `torch.ops.phikernels.<name>`, so plans stay out of the graph.

Every operand travels as a list of tensors: none if it is absent, else its values and then any levels, or its values,
its sites and an empty tensor whose shape is its grid. Attributes travel as a Python literal, with `...` in place of
each number, since numbers may be symbols. A last output stands for the options in force, and the gradient op takes it.
"""

import ast
import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from phikernels.core.layouts import Layout
from phikernels.core.metas import Meta
from phikernels.dispatcher import settings
from phikernels.errors import InvalidArgumentError
from phikernels.registry.schema import Attrs, Op
from phikernels.tensors.rulebooks import Rulebook
from phikernels.torch import crossing, kernel_calls, pullbacks, symbolic
from phikernels.torch.indexes import hand_out, unwrap
from phikernels.torch.operands import RULEBOOK, Operand, device_of, sites_dtype

_settings_by_id: dict[int, settings.Settings] = {}


def call(op: Op, operands: Sequence[Operand], attrs: Attrs, options: torch.Tensor | None = None) -> list[Operand]:
    numbers: list[Any] = []
    literal = "{" + "".join([f"'{name}': {_literal(name, value, numbers)}, " for name, value in attrs.items()]) + "}"
    *outputs, _ = getattr(torch.ops.phikernels, op.name)(*[_pack(each) for each in operands], literal, numbers, options)
    return [_unpack(tensors) for tensors in outputs]


def _literal(name: str, value: Any, numbers: list[Any]) -> str:
    if isinstance(value, (np.generic, np.ndarray, torch.Tensor)):
        value = value.tolist()
    if value is None or isinstance(value, (bool, str)):
        return repr(value)
    if isinstance(value, (int, float, torch.SymInt, torch.SymFloat)):
        numbers.append(value)
        return "..."
    if isinstance(value, (list, tuple)):
        items = "".join([f"{_literal(name, item, numbers)}, " for item in value])
        return f"[{items}]" if isinstance(value, list) else f"({items})"
    raise InvalidArgumentError(
        f"in a traced call {name} must be None, a number, a string or a sequence of them, got {type(value).__name__}"
    )


def _filled(template: Any, numbers: Iterator[Any]) -> Any:
    if isinstance(template, (list, tuple)):
        return type(template)(_filled(item, numbers) for item in template)
    return next(numbers) if template is ... else template


def _pack(operand: Operand) -> list[torch.Tensor]:
    # A gradient op looks its rulebook up again.
    tensors = [unwrap(part) for part in operand.parts if not isinstance(part, Rulebook)]
    return tensors if operand.grid is None else [*tensors, tensors[1].new_empty((*operand.grid, 0))]


def _unpack(tensors: Sequence[torch.Tensor]) -> Operand:
    if len(tensors) == 3 and tensors[2].ndim > 1:
        return Operand((tensors[0], tensors[1]), tuple(tensors[2].shape[:-1]))
    return Operand(tuple(tensors))


_parsed = functools.lru_cache(maxsize=1024)(ast.literal_eval)


def _decode(arguments: Sequence[Any]) -> tuple[list[Operand], Attrs]:
    *lists, literal, numbers, _ = arguments
    remaining = iter(numbers)
    attrs = {name: _filled(template, remaining) for name, template in _parsed(literal).items()}
    return [_unpack(tensors) for tensors in lists], attrs


@functools.cache
def define(op: Op) -> None:
    """Make an op known to torch."""
    inputs = "".join(f"Tensor[] {name}, " for name in op.inputs)
    schema = f"({inputs}str _attrs, Scalar[] _numbers, Tensor? _options) -> ({'Tensor[], ' * len(op.outputs)}Tensor)"
    definition = torch.library.custom_op(
        f"phikernels::{op.name}",
        lambda *arguments: _run(op, arguments),
        mutates_args=(),
        schema=schema,
        tags=(torch.Tag.cudagraph_unsafe,),
    )
    definition.register_fake(lambda *arguments: _run_fake(op, arguments))
    definition.register_autograd(_backward, setup_context=functools.partial(_save, op))


def _run(op: Op, arguments: Sequence[Any]) -> tuple[Any, ...]:
    operands, attrs = _decode(arguments)
    with _under(arguments[-1]):
        outputs = kernel_calls.run(op, kernel_calls.freeze_indexes(op, operands), attrs)
        options = settings.current()
    _settings_by_id[id(options)] = options
    handed_out = [
        Operand() if name == RULEBOOK else Operand((*out.parts[:1], *map(hand_out, out.parts[1:])), out.grid)
        for name, out in zip(op.outputs, outputs, strict=True)
    ]
    return *map(_pack, handed_out), torch.tensor(id(options), device="cpu")


def _under(options: torch.Tensor | None) -> contextlib.AbstractContextManager[None]:
    return crossing.torch_threads() if options is None else settings.using(_settings_by_id[int(options)])


def _run_fake(op: Op, arguments: Sequence[Any]) -> tuple[Any, ...]:
    operands, attrs = _decode(arguments)
    outputs = [
        Operand() if meta is None or name == RULEBOOK else _fake_output(meta, operands)
        for name, meta in zip(op.outputs, symbolic.infer(op, operands, attrs), strict=True)
    ]
    return *map(_pack, outputs), torch.empty((), dtype=torch.int64, device="cpu")


def _fake_output(meta: Meta, inputs: Sequence[Operand]) -> Operand:
    def sizes(extents: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(torch.library.get_ctx().new_dynamic_size() if n is None else symbolic.as_size(n) for n in extents)

    values = torch.empty(sizes(meta.values.shape), dtype=crossing.torch_dtype(meta.dtype), device=device_of(inputs))
    if meta.layout is Layout.SPARSE_COO:
        sites = values.new_empty((meta.sparse_dims, values.shape[0]), dtype=sites_dtype(inputs))
        return Operand((values, sites), sizes(meta.shape[: meta.sparse_dims]))
    sequences = sizes(meta.sequences or [None]) if meta.layout is Layout.RAGGED else ()
    return Operand((values, *(values.new_empty(count + 1, dtype=torch.int64) for count in sequences)))


@crossing.uncompiled
def _save(op: Op, ctx: Any, inputs: Sequence[Any], output: Sequence[Any]) -> None:
    operands, attrs = _decode(inputs)
    *outputs, ctx.options = output
    pullbacks.save(ctx, op, operands, [_unpack(tensors) for tensors in outputs], attrs)


def _backward(ctx: Any, *out_grads: Any) -> tuple[Any, ...]:
    def route(op: Op, operands: Sequence[Operand], attrs: Attrs) -> list[Operand]:
        define(op)
        return call(op, operands, attrs, ctx.options)

    gradients = pullbacks.pull(ctx, out_grads[0][0], route) + [None] * 3
    # torch wants a list wherever it took one for a list of tensors. Only the values, which come first, have gradients.
    return tuple(
        [gradient if is_needed else None for is_needed in needs] if isinstance(needs, list) else None
        for gradient, needs in zip(gradients, ctx.needs_input_grad, strict=False)
    )
