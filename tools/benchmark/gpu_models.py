"""Whole networks on a GPU, in the precisions that people use there. Every call builds all its rulebooks."""

import contextlib
import functools
import importlib
from collections.abc import Iterator
from typing import Any

from tools.benchmark import backbones
from tools.benchmark.inputs import Inputs
from tools.benchmark.races import OURS, Entrant, Race, Run, Runs
from tools.benchmark.sparse import GPU_PEERS

# For sites and features. Gradients are not compared, since with no loss scaling many of them vanish in float16.
AGREEMENT = (0, 5e-2)


@contextlib.contextmanager
def _allowing_tf32(entrant: str) -> Iterator[None]:
    """Set torch's flag, which we follow, and the peer's own."""
    import torch

    flags: list[tuple[Any, str]] = [(torch.backends.cuda.matmul, "allow_tf32")]
    if entrant != OURS:
        flags.append((importlib.import_module(f"{entrant}.constants"), "SPCONV_ALLOW_TF32"))
    with contextlib.ExitStack() as undo:
        for holder, name in flags:
            undo.callback(setattr, holder, name, getattr(holder, name))
            setattr(holder, name, True)
        yield


def _runs(inputs: Inputs, network: str, half: bool, trains: bool, entrant: str) -> Runs:
    """Train under autocast, but infer with the weights themselves in float16, as spconv's evaluation mode needs."""
    import torch

    model, forward = backbones.prepare(inputs, network, entrant)
    dtype = torch.float16 if half and not trains else torch.float32
    model.train(trains).to(dtype)
    device = next(model.parameters()).device.type

    def call() -> Any:
        with contextlib.nullcontext() if half else _allowing_tf32(entrant), torch.set_grad_enabled(trains):
            with torch.autocast(device, torch.float16, enabled=half and trains):
                sites, features = forward(lambda x: model(x.replace_feature(x.features.to(dtype))))
            if trains:
                model.zero_grad()
                features.float().square().mean().backward()
        return sites, features

    # A peer that cannot run this sits out, and does not end the table.
    call()
    return {"step": Run(call, backbones.by_site)}


def race(title: str, inputs: Inputs, targets: dict[str, float], *, network: str, half: bool, trains: bool) -> Race:
    runs = functools.partial(_runs, inputs, network, half, trains)
    entrants = [
        Entrant(name, "torch" if name == OURS else name, functools.partial(runs, name)) for name in (OURS, *GPU_PEERS)
    ]
    return Race(title, entrants, targets, agreement=AGREEMENT)
