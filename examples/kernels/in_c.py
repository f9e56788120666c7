"""A kernel in C, called through ctypes. Running this file compiles it with `cc` and checks it."""

import ctypes
import math
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import phikernels as phi
import phikernels.testing

# A plugin would ship the compiled library in its wheel.
with tempfile.TemporaryDirectory() as folder:
    source, library = Path(__file__).with_name("send_recv.c"), Path(folder, "send_recv.so")
    subprocess.run(["cc", "-O3", "-shared", "-fPIC", source, "-o", library], check=True)
    send_recv_sum = ctypes.CDLL(str(library)).send_recv_sum

floats, indices, counts = (np.ctypeslib.ndpointer(each, flags="C") for each in (np.float32, np.int64, np.int32))
send_recv_sum.argtypes = [floats, indices, indices, ctypes.c_int64, ctypes.c_int64, floats, counts]
send_recv_sum.restype = None

phi.register_backend(phi.Backend("c", place="cpu", priority=20))


@phi.register_kernel(
    "graph_send_recv",
    backend="c",
    dtypes=["float32"],
    # The dispatcher converts int32 indices, and makes every input contiguous.
    inputs={"src_index": phi.Arg(dtype="int64"), "dst_index": phi.Arg(dtype="int64")},
    supports=lambda x, src_index, dst_index, *, pool_type: None if pool_type == "SUM" else "it only sums",
)
def graph_send_recv(
    ctx: phi.Context, x: phi.Tensor, src_index: phi.Tensor, dst_index: phi.Tensor, *, pool_type: str, out_size: int
) -> tuple[Any, Any]:
    out, dst_count = ctx.zeros((out_size, *x.shape[1:]), x.dtype), ctx.zeros(out_size, np.int32)
    send_recv_sum(x.data, src_index.data, dst_index.data, src_index.shape[0], math.prod(x.shape[1:]), out, dst_count)
    return out, dst_count


if __name__ == "__main__":
    for check in phikernels.testing.checks("c"):
        check()
        print(f"{check} passed")
