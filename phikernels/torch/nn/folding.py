"""Makes a copy of a model for inference, in which each convolution does the work of the layers that follow it."""

from typing import Any

import torch

from phikernels.errors import InvalidArgumentError
from phikernels.torch import internals
from phikernels.torch.modes import TRACKED, is_traced, mode_of
from phikernels.torch.nn import fusing, tracing
from phikernels.torch.nn.containers import SparseModule, SparseSequential
from phikernels.torch.nn.convolution import SparseConvolution
from phikernels.torch.nn.voxels import SparseConvTensor


def fold(model: torch.nn.Module) -> torch.nn.Module:
    """Return a copy of a model in `eval()` whose sparse convolutions also apply BatchNorm, bias, residual and ReLU.

    The copy has the same classes and state dict, and gives the same outputs within rounding. It keeps its weights
    rearranged from its first call on, so it does not see a later edit of them through `.data`.
    """
    if not isinstance(model, torch.nn.Module):
        raise InvalidArgumentError(f"fold: model must be a torch.nn.Module, got {type(model).__name__}")
    for name, module in model.named_modules():
        if module.training:
            raise InvalidArgumentError(f"fold: {name or 'model'} is in training mode; call model.eval() first")
    with torch.inference_mode(False):
        folded = tracing.copied(model).requires_grad_(False)
    for module in folded.modules():
        if "forward" not in vars(module) and any(isinstance(each, SparseConvolution) for each in module.modules()):
            module.forward = FoldedForward(module)
    return folded


class FoldedForward:
    """Takes the place of one module's `forward`, which it still calls for whatever has no fused form."""

    def __init__(self, module: torch.nn.Module) -> None:
        self.module = module
        # The state that was traced, and the stages that came of it.
        self._traced: tuple[Any, list[fusing.Stage] | None] = None, None

    def __reduce__(self) -> tuple[Any, ...]:
        return FoldedForward, (None,), {"module": self.module}

    @property
    def __wrapped__(self) -> Any:
        """Return the module's own `forward`. Under this name `inspect.signature` finds it too."""
        return type(self.module).forward.__get__(self.module)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        x = arguments[0] if len(arguments) == 1 and not keywords else None
        if isinstance(x, SparseConvTensor) and not is_traced([x.features]) and (stages := self._stages_for(x)):
            return fusing.run(stages, x)
        return self.__wrapped__(*arguments, **keywords)

    def _stages_for(self, x: SparseConvTensor) -> list[fusing.Stage] | None:
        modules = list(self.module.modules())
        tensors = [each for module in modules for each in internals.own_tensors(module) if each.is_floating_point()]
        if mode_of([x.features, *tensors]) & TRACKED:
            return None
        # Each of these changes when a model is moved, cast, loaded, hooked or given other layers.
        state = (
            type(x),
            [(each, each.training, internals.has_forward_hooks(each)) for each in modules],
            [(each.data_ptr(), each.dtype, internals.version_of(each)) for each in tensors],
        )
        if state != self._traced[0]:
            forwards = [each.forward for each in modules if isinstance(each.forward, FoldedForward)]
            chain = tracing.trace(self.module, type(x), forwards)
            self._traced = state, _in_runs(self.module) if chain is None else fusing.stages_of(chain)
        return self._traced[1]


def _in_runs(module: torch.nn.Module) -> list[fusing.Stage] | None:
    """Fuse each convolution with the norms and ReLUs after it, in a SparseSequential that cannot be traced whole."""
    if not isinstance(module, SparseSequential) or type(module).forward is not SparseSequential.forward:
        return None
    runs: list[list[torch.nn.Module]] = []
    for member in (module[at] for at in range(len(module))):
        if runs and isinstance(runs[-1][0], SparseConvolution) and isinstance(member, (*tracing.NORMS, torch.nn.ReLU)):
            runs[-1].append(member)
        else:
            runs.append([member])
    if len(runs) in (1, len(module)):
        return None
    return [_like(module, [_fused_run(module, run) if len(run) > 1 else run[0] for run in runs]).forward]


def _like(sequence: SparseSequential, members: list[torch.nn.Module]) -> SparseSequential:
    """Make a sequence that treats its dense members as `sequence` does."""
    made = SparseSequential(*members)
    vars(made).update(training=False, _run_dense=sequence._run_dense)
    return made


def _fused_run(sequence: SparseSequential, members: list[torch.nn.Module]) -> SparseModule:
    run = _like(sequence, members)
    run.forward = FoldedForward(run)  # type: ignore[method-assign]
    return run
