"""Mode along an axis. Peers return any occurrence of the mode, so gradients are compared by each lane's total."""

import functools
from typing import Any

import numpy as np

from tools.benchmark.frameworks import paddle_runs, to_paddle, to_torch, torch_runs
from tools.benchmark.inputs import Inputs, normal
from tools.benchmark.races import OURS, Array, Entrant, Race, Run, Runs, on_host, our_runs


def race(
    title: str, inputs: Inputs, targets: dict[str, float], *, axis: int, choices: int | None, dtype: str = "float32"
) -> Race:
    """With `choices`, the values are drawn from that many; without, nearly all are distinct."""
    shape = (max(int(4096 * inputs.scale), 1), 1024)
    x = np.random.default_rng(1).choice(normal((choices,), dtype), shape) if choices else normal(shape, dtype)
    grad = normal((shape[1 - axis],), dtype, seed=2)

    def lane_totals(result: Any) -> list[Array]:
        return [on_host(result)[0].sum(axis)]

    def by_lane(runs: Runs) -> Runs:
        return {"cold": runs["cold"], "backward": runs["backward"]._replace(read=lane_totals)}

    def ours() -> Runs:
        tensors = [inputs.tensor(x)]
        return by_lane(our_runs("mode", lambda: tensors, tensors, inputs.tensor(grad), axis=axis))

    def in_torch() -> Runs:
        leaf = to_torch(x, inputs.place, leaf=True)
        return by_lane(torch_runs(lambda: leaf.mode(axis)[0], [leaf], to_torch(grad, inputs.place), ["cold"]))

    def in_paddle() -> Runs:
        import paddle

        leaf = to_paddle(x, leaf=True)
        return by_lane(paddle_runs(lambda: paddle.mode(leaf, axis)[0], leaf, grad, ["cold"]))

    def in_scipy() -> Runs:
        from scipy.stats import mode

        return {"cold": Run(functools.partial(mode, x, axis), lambda result: [result.mode])}

    entrants = [Entrant(OURS, OURS, ours), Entrant("torch", "torch", in_torch)]
    if inputs.place == "cpu":
        entrants += [Entrant("Paddle", "paddle", in_paddle), Entrant("SciPy", "scipy", in_scipy)]
    return Race(title, entrants, targets)
