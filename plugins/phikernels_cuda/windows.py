"""The table of pairs of any windows."""

from typing import Any

from phikernels import Context, Layout, Tensor
from phikernels_cuda.primitives import windows
from phikernels_cuda.primitives.common import kernel


@kernel("window_pairs", Layout.SPARSE_COO)
def window_pairs(ctx: Context, x: Tensor, **window: Any) -> tuple[Tensor, Tensor]:
    rulebook, _ = windows.rulebook_for(x, ctx.geometry)
    return rulebook.on_outputs(ctx.empty((rulebook.out_sites.shape[1], 0), x.dtype)), rulebook.as_table()
