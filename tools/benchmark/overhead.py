"""The cost of one call of a kernel that does nothing."""

from collections.abc import Callable
from typing import Any

import numpy as np

import phikernels as phi
from tools.benchmark.inputs import Inputs
from tools.benchmark.races import OURS, Entrant, Race, Run, Runs

REPEATS = 2000


def _repeated(call: Callable[..., Any], *arguments: Any) -> Runs:
    def run() -> Any:
        for _ in range(REPEATS):
            result = call(*arguments)
        return result

    return {"warm": Run(run)}


def _ours() -> Runs:
    result = np.ones(1, np.float32)

    @phi.define_op("nothing")
    def nothing(x: phi.Meta) -> phi.Meta:
        return phi.Meta(x.shape, x.dtype)

    @phi.register_kernel("nothing", backend="cpu", dtypes=["float32"])
    def kernel(ctx: phi.Context, x: phi.Tensor) -> Any:
        return result

    return _repeated(phi.dispatch, "nothing", phi.tensor(result.copy()))


def _torch_library() -> Runs:
    import torch

    result, library = torch.ones(1), torch.library.Library("benchmark", "FRAGMENT")
    library.define("nothing(Tensor x) -> Tensor")
    library.impl("nothing", lambda x: result, "CPU")
    # The op lasts only as long as its library does.
    _libraries.append(library)
    return _repeated(torch.ops.benchmark.nothing.default, torch.ones(1))


_libraries: list[Any] = []


def race(title: str, inputs: Inputs, targets: dict[str, float]) -> Race:
    entrants = [Entrant(OURS, OURS, _ours), Entrant("torch.library", "torch", _torch_library)]
    return Race(title, entrants, targets, repeats=REPEATS)
