"""Rewrites an exported program in ATen operators."""

import functools
from typing import Any

import torch

from phikernels.errors import InvalidArgumentError
from phikernels.torch.memory.operands import map_leaves
from phikernels.torch.operators import library, schemas, symbolic
from phikernels.torch.operators.schemas import Schemas
from phikernels.torch.plain import forms
from phikernels.torch.plain.indexing import where_true

BATCH_NORM = torch.ops.aten.batch_norm.default


def portable(program: torch.export.ExportedProgram) -> torch.export.ExportedProgram:
    """Return a program from `torch.export.export` with each of our operators replaced by plain torch ops.

    The result is for inference. It can be saved, and then loaded without phikernels, or compiled by AOTInductor.
    An op that has no form from `register_plain_form` is an error.
    """
    if not isinstance(program, torch.export.ExportedProgram):
        raise InvalidArgumentError(
            f"portable: program must be the result of torch.export.export, got {type(program).__name__}"
        )
    composites = torch.export.default_decompositions()
    # Batch normalisation goes too, since a compiler could not trace it without our `nn.statistics`.
    table = {key: composites[key] for key in composites if key.namespace != "aten" or key is BATCH_NORM}
    for found in library.defined():
        for overload in schemas.OVERLOADS:
            operator = getattr(getattr(torch.ops.phikernels, found.name), overload)
            table[operator] = functools.partial(_decompose, found, overload)
    rewritten: torch.export.ExportedProgram = program.run_decompositions(table | forms.operator_forms)
    return rewritten


def _decompose(found: Schemas, overload: str, /, *args: Any, **kwargs: Any) -> Any:
    operands, attrs = found.operands_and_attrs(overload, args, kwargs)
    results = forms.trace(found.op, operands, attrs)
    for at, meta in enumerate(symbolic.infer(found.op, operands, attrs)):
        # The program has a symbol for each size that depends on the data, and torch will not merge two of them.
        for axis, extent in enumerate(meta.shape if isinstance(results[at], torch.Tensor) else ()):
            if extent is None:
                every = where_true(results[at].new_ones(results[at].shape[axis], dtype=torch.bool))
                results[at] = results[at].index_select(axis, every)
    # The program may view what the operator returned, which was contiguous.
    results = map_leaves(lambda leaf: None if leaf is None else leaf.contiguous(), results)
    return found.returned(overload, results, torch.zeros((), dtype=torch.int64))
