"""Shows torch the tensors inside a SparseConvTensor.

torch.export, torch.func and DDP walk pytrees. FSDP, and DDP's search for unused parameters, walk dataclasses.
"""

import dataclasses
import functools
import json
from typing import Any

from phikernels.torch import internals
from phikernels.torch.memory.indexes import FrozenIndex, lasting_copy
from phikernels.torch.nn.sites import Sites
from phikernels.torch.nn.windows import Step, Windows, step_of

OWN = ("_features", "_sites", "indice_dict", "batch_size", "spatial_shape")
# `dataclasses` reads this from each base class that has fields.
DATACLASS_PARAMS = vars(dataclasses.make_dataclass("Fields", ()))["__dataclass_params__"]


def dataclass_fields(*names: str) -> Any:
    """Return the `__dataclass_fields__` of a class whose constructor takes the attributes of these names."""
    return vars(dataclasses.make_dataclass("Fields", names))["__dataclass_fields__"]


def register(kind: Any) -> None:
    """Make a class a pytree of its features, its indices, the sites in `indice_dict`, and any other attributes."""
    internals.register_pytree_node(
        kind,
        _flatten,
        functools.partial(_unflatten, kind),
        flatten_with_keys_fn=_flatten_with_keys,
        # Exported programs store this name.
        serialized_type_name=f"{kind.__module__}.{kind.__qualname__}",
        to_dumpable_context=json.dumps,
        from_dumpable_context=lambda text: _as_tuples(json.loads(text)),
    )


def _flatten(x: Any) -> tuple[list[Any], Any]:
    leaves = [x.features, x.indices]
    entries: list[tuple[Any, ...]] = []
    for key, entry in list(x.indice_dict.items()):
        if (step := step_of(entry)) is None:
            entries.append((key, entry))
            continue
        if isinstance(step.sites, FrozenIndex) or isinstance(step.out_sites, FrozenIndex):
            # Leaves may be written, so the tensor goes by them from now on, as it does by `indices`.
            step = Step(_leaf(step.sites), step.grid, step.windows, _leaf(step.out_sites), step.may_repeat)
            x.indice_dict[key] = _entry(type(x), step)
        leaves += [step.sites, step.out_sites]
        entries.append((key, step.grid, tuple(step.windows), step.may_repeat))
    others = {name: value for name, value in vars(x).items() if name not in OWN and not _is_default(x, name, value)}
    return [*leaves, *others.values()], (x._grid(), tuple(entries), tuple(others))


def _leaf(sites: Any) -> Any:
    return lasting_copy(sites) if isinstance(sites, FrozenIndex) else sites


def _entry(kind: Any, step: Step) -> Any:
    return step if kind._dialect.entry is None else kind._dialect.entry(step, kind._dialect.algo)


def _is_default(x: Any, name: str, value: Any) -> bool:
    default = getattr(type(x), name, OWN)
    return value is default or (type(value) is dict and not value and default == {})


def _flatten_with_keys(x: Any) -> tuple[list[tuple[Any, Any]], Any]:
    leaves, context = _flatten(x)
    return [(internals.SequenceKey(at), leaf) for at, leaf in enumerate(leaves)], context


def _unflatten(kind: Any, leaves: Any, context: Any) -> Any:
    """Check nothing, since torch also puts placeholders and descriptions in the place of tensors."""
    (features, rows, *rest), (grid, entries, others), indice_dict = leaves, context, {}
    for key, *held in entries:
        if len(held) == 1:
            indice_dict[key] = held[0]
        else:
            indice_dict[key] = _entry(kind, Step(rest.pop(0), held[0], Windows(*held[1]), rest.pop(0), held[2]))
    x = kind._of(features, Sites(None, rows), grid, indice_dict)
    for name, value in zip(others, rest, strict=True):
        setattr(x, name, value)
    return x


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value
