"""The checks that torch's inner operators leave to their callers, and that no meta kernel makes.

Their CPU kernels read past the end of an argument that breaks one, and so would a plugin's. `phikernels check` also
relies on them to tell which variations of a sample are valid.
"""

import math
import re
from collections.abc import Callable, Iterator
from typing import Any

from phikernels.core.metas import Meta
from phikernels.errors import InvalidArgumentError
from phikernels.torch.aten import inference
from phikernels.torch.aten.schemas import Named, Operator, operator_for, overloads

# Yields the names of some inputs, and the shape that those must have which the call has.
Shapes = Iterator[tuple[str, tuple[int, ...]]]

# Operators whose `index` holds positions along the axis `dim` of `self`.
INDEXED = ("gather", "scatter", "scatter_add", "scatter_reduce", "index_select", "index_add", "index_copy")


def _batch_norm(input: Meta, **others: Any) -> Shapes:
    _require(input.ndim > 1 and 0 not in input.shape, "input must have a batch and channels, and not be empty")
    yield "grad_out", input.shape
    yield "weight bias running_mean running_var", (input.shape[1],)
    if others.get("training", others.get("train", True)):
        yield "save_mean save_invstd", (input.shape[1],)


def _layer_norm(input: Meta, normalized_shape: tuple[int, ...], **others: Any) -> Shapes:
    outer = input.shape[: max(input.ndim - len(normalized_shape), 0)]
    _require(bool(normalized_shape), "normalized_shape must have at least one axis")
    yield "input grad_out", (*outer, *normalized_shape)
    yield "weight bias", tuple(normalized_shape)
    yield "mean rstd", (*outer, *[1] * len(normalized_shape))


def _group_norm(input: Meta, N: int, C: int, HxW: int, group: int, **others: Any) -> Shapes:
    is_whole = input.shape[:2] == (N, C) and math.prod(input.shape[2:]) == HxW and group > 0 and not C % group
    _require(is_whole, "N, C and HxW must be the sizes of input, and group must divide C")
    yield "grad_out", input.shape
    yield "weight bias", (C,)
    yield "mean rstd", (N, group)


def _attention(query: Meta, key: Meta, attn_mask: Meta | None, **others: Any) -> Shapes:
    is_whole = query.ndim == key.ndim == 4 and 0 not in (*query.shape, *key.shape)
    _require(is_whole and not query.shape[1] % key.shape[1], "query and key must have four axes, and heads that match")
    yield "key value", (query.shape[0], *key.shape[1:3], query.shape[3])
    yield "grad_out out", query.shape
    yield "logsumexp", query.shape[:3]
    scores = (*query.shape[:3], key.shape[2])
    if attn_mask is not None:
        pairs = zip(reversed(attn_mask.shape), reversed(scores), strict=False)
        yield "attn_mask", tuple(1 if given == 1 else wanted for given, wanted in pairs)[::-1]


def _like_the_gradient(grad_output: Meta, **others: Any) -> Shapes:
    yield "output", grad_output.shape


def _loss(self: Meta, **others: Any) -> Shapes:
    yield "target", self.shape


RULES: dict[str, Callable[..., Shapes]] = {
    r"_?native_batch_norm.*": _batch_norm,
    r"native_layer_norm.*|_fused_rms_norm_backward": _layer_norm,
    r"native_group_norm.*": _group_norm,
    r"_scaled_dot_product_flash_attention_for_cpu.*": _attention,
    r"_(log_)?softmax_backward_data": _like_the_gradient,
    r"binary_cross_entropy(_backward)?": _loss,
}


def _require(holds: bool, message: str) -> None:
    if not holds:
        raise InvalidArgumentError(message)


def check_shapes(operator: Operator, named: Named) -> None:
    """Raise unless the Metas among these arguments agree with each other."""
    for pattern, rule in RULES.items():
        for names, shape in rule(**named) if re.fullmatch(pattern, operator.base) else ():
            for name in names.split():
                meta = named.get(name)
                _require(meta is None or meta.shape == shape, f"{name} must have the shape {shape}, got {meta}")


def check_gradient(operator: Operator, named: Named) -> None:
    """Raise unless the gradient of a sliding window has the shape of the forward result. The tensors are Specs."""
    forward = overloads().get(operator.name.removesuffix("_backward"))
    if forward is None or not re.search(r"(pool|pad)[123]d(_with_indices)?_backward", operator.base):
        return
    function, gradient = operator_for(forward), named["grad_output"]
    given = {"output_size": gradient.shape[-3 if "3d" in operator.base else -2 :]} | named
    if given.keys() >= set(function.names):
        found = inference.expected(function, inference.outline({name: given[name] for name in function.names}))
        _require(not isinstance(found, str), str(found))
        _require(found[0].shape == gradient.shape, "grad_output must have the shape of the forward result")  # type: ignore[union-attr]


def bounds_of(operator: Operator) -> Callable[..., dict[str, range]] | None:
    """Return the op's `bounds` rule, if it has an index whose range is known."""

    def along_dim(self: Meta, *others: Any, dim: int, **attrs: Any) -> dict[str, range]:
        return {"index": range(self.shape[dim] if self.ndim else 1)}

    def rows(weight: Meta, *others: Any, **attrs: Any) -> dict[str, range]:
        return {"indices": range(weight.shape[0])}

    def positions(grad_output: Meta, self: Meta, *others: Any, **attrs: Any) -> dict[str, range]:
        return {"indices": range(math.prod(self.shape[-3 if "3d" in operator.base else -2 :]))}

    if re.search(r"max_pool[23]d.*_backward", operator.base) and "indices" in operator.names:
        return positions
    return rows if operator.base == "embedding" else along_dim if operator.base.removesuffix("_") in INDEXED else None
