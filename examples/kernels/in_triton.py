"""A kernel in Triton. Running this file checks it. It needs triton, torch, and on a GPU the `cuda` backend's extra.

It has not run on a GPU. It is tested on the host, under Triton's interpreter, which TRITON_INTERPRET=1 turns on.
"""

import contextlib
import os
from typing import Any

import torch
import triton
import triton.language as tl
from torch.utils.dlpack import from_dlpack

import phikernels as phi
import phikernels.testing

BLOCK = 4096
ON_HOST = os.environ.get("TRITON_INTERPRET") == "1"

phi.register_backend(phi.Backend("triton", place="cpu" if ON_HOST else "gpu", priority=20))


@triton.jit
def relu_blocks(x, out, size, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    # A program's number is int32, in which the offset of element 2^31 would wrap round.
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + offsets, mask=offsets < size)
    # `tl.maximum` would turn a NaN into 0.
    tl.store(out + offsets, tl.where(values < 0, 0, values), mask=offsets < size)


@phi.register_kernel("relu", backend="triton", dtypes=["float32"])
def relu(ctx: phi.Context, x: phi.Tensor) -> Any:
    out = ctx.empty(x.shape, x.dtype)
    # Triton takes torch's tensors, and launches on torch's current stream.
    with contextlib.nullcontext() if ON_HOST else torch.cuda.stream(torch.cuda.ExternalStream(ctx.stream.ptr)):
        if out.size:
            relu_blocks[(triton.cdiv(out.size, BLOCK),)](from_dlpack(x), from_dlpack(out), out.size, BLOCK)
    return out


if __name__ == "__main__":
    for check in phikernels.testing.checks("triton"):
        check()
        print(f"{check} passed")
