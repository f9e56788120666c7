"""Hands arrays to the peers' frameworks, and takes their gradients."""

from collections.abc import Callable, Iterable
from typing import Any

from tools.benchmark.races import Array, Run, Runs


def to_torch(array: Array, place: str, leaf: bool = False) -> Any:
    import torch

    is_bfloat16 = array.dtype.name == "bfloat16"
    shared = torch.from_numpy(array.view("int16")).view(torch.bfloat16) if is_bfloat16 else torch.from_numpy(array)
    return shared.to("cpu" if place == "cpu" else "cuda").requires_grad_(leaf)


def torch_runs(forward: Callable[[], Any], leaves: list[Any], grad: Any, phases: Iterable[str]) -> Runs:
    """`forward` stands for each of `phases`, and autograd gives the backward."""
    import torch

    out = forward()
    backward = Run(lambda: torch.autograd.grad(out, leaves, grad, retain_graph=True))
    return dict.fromkeys(phases, Run(torch.no_grad()(forward))) | {"backward": backward}


def to_paddle(array: Array, leaf: bool = False) -> Any:
    import paddle

    return paddle.to_tensor(array, place="cpu", stop_gradient=not leaf)


def paddle_runs(forward: Callable[[], Any], leaf: Any, grad: Array, phases: Iterable[str]) -> Runs:
    import paddle

    out, upstream = forward(), to_paddle(grad)
    backward = Run(lambda: paddle.grad([out], [leaf], [upstream], retain_graph=True))
    return dict.fromkeys(phases, Run(paddle.no_grad()(forward))) | {"backward": backward}
