"""What `range`, `min` and `max` mean inside a loop.

Numba's own `range` divides to count its steps before it starts, and its `min` and `max` are compiled as functions of
their own. These give the same values from much less code.
"""

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.imputils import RefType, iternext_impl
from numba.core.registry import cpu_target
from numba.extending import lower_builtin, models, register_model

from phikernels_cpu.simd.vectors import instruction

I64 = ir.IntType(64)


class Steps(types.SimpleIteratorType):
    """The address of the next value, the stop, and the step, which must not be 0."""


STEPS = Steps("Steps", types.int64)
_LAYOUT = ir.LiteralStructType([I64.as_pointer(), I64, I64])
register_model(Steps)(lambda manager, kind: models.PrimitiveModel(manager, kind, _LAYOUT))


@instruction
def _range(*kinds: Any) -> Any:
    def emit(context: Any, builder: Any, *values: Any) -> Any:
        bounds = [context.cast(builder, value, kind, types.int64) for value, kind in zip(values, kinds, strict=True)]
        start, stop, step = (I64(0), *bounds, I64(1)) if len(bounds) == 1 else (*bounds, I64(1))[:3]
        return cgutils.pack_struct(builder, [cgutils.alloca_once_value(builder, start), stop, step])

    return STEPS, emit


@lower_builtin("iternext", Steps)
@iternext_impl(RefType.UNTRACKED)
def _next(context: Any, builder: Any, signature: Any, values: Any, result: Any) -> None:
    place, stop, step = cgutils.unpack_tuple(builder, values[0], 3)
    value, ascends = builder.load(place), builder.icmp_signed(">", step, I64(0))
    result.set_valid(builder.select(ascends, *(builder.icmp_signed(order, value, stop) for order in "<>")))
    result.yield_(value)
    builder.store(builder.add(value, step, flags=["nsw"]), place)


def _extreme(beats: Any) -> Any:
    @instruction
    def extreme(*kinds: Any) -> Any:
        common = cpu_target.typing_context.unify_types(*kinds)

        def emit(context: Any, builder: Any, *values: Any) -> Any:
            compare = context.get_function(beats, types.boolean(common, common))
            best, *others = (context.cast(builder, *each, common) for each in zip(values, kinds, strict=True))
            for other in others:
                best = builder.select(compare(builder, (other, best)), other, best)
            return best

        return common, emit

    return extreme


REPLACEMENTS = {"range": _range, "min": _extreme(operator.lt), "max": _extreme(operator.gt)}
