"""Sequence pooling: one sequence for each node of the graph that has an edge, as long as its degree."""

import functools
from dataclasses import dataclass

import numpy as np

import phikernels as phi
from tools.benchmark.frameworks import paddle_runs, to_paddle, to_torch, torch_runs
from tools.benchmark.inputs import Inputs, normal
from tools.benchmark.races import OURS, Array, Entrant, Race, Run, Runs, our_runs


@dataclass(frozen=True)
class Sequences:
    inputs: Inputs
    x: Array
    grad: Array
    offsets: Array
    # "sum" or "max".
    reduce: str


def _ours(case: Sequences) -> Runs:
    x = phi.ragged(case.inputs.tensor(case.x), offsets=case.offsets)
    runs = our_runs("sequence_pool", lambda: [x], [x], case.inputs.tensor(case.grad), pooltype=case.reduce)
    return {phase: runs[phase] for phase in ("warm", "backward")}


def _segment_reduce(case: Sequences) -> Runs:
    import torch

    place = case.inputs.place
    x, offsets = to_torch(case.x, place, leaf=True), to_torch(case.offsets, place)
    forward = functools.partial(torch.segment_reduce, x, case.reduce, offsets=offsets, unsafe=True)
    return torch_runs(forward, [x], to_torch(case.grad, place), ["warm"])


def _embedding_bag(case: Sequences) -> Runs:
    from torch.nn.functional import embedding_bag

    place = case.inputs.place
    x, rows = to_torch(case.x, place, leaf=True), to_torch(np.arange(len(case.x)), place)
    bag = functools.partial(
        embedding_bag, rows, offsets=to_torch(case.offsets, place), mode=case.reduce, include_last_offset=True
    )
    # Weights that want no gradient take a faster path.
    return torch_runs(lambda: bag(x), [x], to_torch(case.grad, place), []) | {
        "warm": Run(functools.partial(bag, x.data))
    }


def _paddle(case: Sequences) -> Runs:
    from paddle import geometric

    lengths, pool = np.diff(case.offsets), getattr(geometric, f"segment_{case.reduce}")
    x, owners = to_paddle(case.x, leaf=True), to_paddle(np.repeat(np.arange(len(lengths)), lengths))
    return paddle_runs(lambda: pool(x, owners), x, case.grad, ["warm"])


def _numpy(case: Sequences) -> Runs:
    if case.reduce == "max":
        return {"warm": Run(lambda: np.maximum.reduceat(case.x, case.offsets[:-1]))}
    lengths = np.diff(case.offsets)
    return {
        "warm": Run(lambda: np.add.reduceat(case.x, case.offsets[:-1])),
        "backward": Run(lambda: np.repeat(case.grad, lengths, axis=0)),
    }


def race(
    title: str, inputs: Inputs, targets: dict[str, float], *, reduce: str, width: int = 64, dtype: str = "float32"
) -> Race:
    offsets = np.unique(np.concatenate([[0], np.cumsum(np.bincount(inputs.graph[1]))]))
    x, grad = normal((offsets[-1], width), dtype), normal((len(offsets) - 1, width), dtype, seed=2)
    case = Sequences(inputs, x, grad, offsets, reduce)
    peers = [("segment_reduce", "torch", _segment_reduce), ("embedding_bag", "torch", _embedding_bag)]
    peers += [("Paddle", "paddle", _paddle), ("NumPy", "numpy", _numpy)] if inputs.place == "cpu" else []
    entrants = [Entrant(n, needs, functools.partial(f, case)) for n, needs, f in [(OURS, OURS, _ours), *peers]]
    return Race(title, entrants, targets, traffic=x.nbytes + grad.nbytes)
