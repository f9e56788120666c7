"""The table of pairs of any windows."""

from typing import Any

import numpy as np

from phikernels import Context, Layout, Tensor
from phikernels_cpu.primitives import tables, windows
from phikernels_cpu.runtime.registration import kernel


@kernel("window_pairs", Layout.SPARSE_COO)
def window_pairs(ctx: Context, x: Tensor, **window: Any) -> tuple[Tensor, Tensor]:
    routes, rulebook = windows.find(ctx, x)
    table, outputs = rulebook.as_table(), len(routes.forward.order)
    tables.routes_in(table, routes.forward.taps, len(x.data), outputs, known=routes)
    return rulebook.on_outputs(np.empty((outputs, 0), x.dtype)), table
