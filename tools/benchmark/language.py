"""What `phikernels.torch.enable` costs a model of which the backend serves one op."""

import contextlib
import functools
from typing import Any

import numpy as np

import phikernels as phi
from tools.benchmark.inputs import Inputs
from tools.benchmark.races import OURS, Entrant, Race, Run, Runs

TOKENS = 32


@functools.cache
def _model() -> Any:
    """Build distilgpt2. Its weights are random, since they do not bear on the time and would need a download."""
    import torch
    import transformers

    torch.manual_seed(0)
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6)).eval()


@functools.cache
def _backend() -> str:
    phi.register_backend(phi.Backend("benchmark_tanh", place="cpu", priority=-1))
    phi.register_kernel("aten.tanh", backend="benchmark_tanh", dtypes=["float32"])(lambda ctx, self: np.tanh(self.data))
    return "benchmark_tanh"


def _runs(is_enabled: bool) -> Runs:
    import torch

    import phikernels.torch as bridge

    model, tokens = _model(), torch.arange(TOKENS)[None]

    def forward() -> Any:
        with torch.no_grad(), bridge.enable(_backend()) if is_enabled else contextlib.nullcontext():
            return model(tokens).logits

    return {"step": Run(forward)}


def one_kernel(title: str, inputs: Inputs, targets: dict[str, float]) -> Race:
    """Time a forward pass with a NumPy kernel for `aten.tanh`, entering the block included, against torch alone."""
    entrants = [Entrant(name, "transformers", functools.partial(_runs, name == OURS)) for name in (OURS, "torch")]
    return Race(title, entrants, targets)
