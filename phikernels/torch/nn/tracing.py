"""Finds out what a module does to a sparse tensor, by running its `forward` on stand-ins that hold no data.

A stand-in for features records the chain of steps that leads to it from the input. An in-place operation lengthens the
chain of the stand-in itself, so every name for it sees the change, as with a real tensor. Whatever else a `forward`
asks of a stand-in ends the trace, and the module is then left as it is.
"""

import copy
import functools
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn, TypeAlias

import torch
from torch.nn import functional

from phikernels.torch import internals
from phikernels.torch.nn.containers import SparseSequential
from phikernels.torch.nn.convolution import SparseConvolution
from phikernels.torch.nn.pointwise import OnFeatures


@dataclass(eq=False)
class Convolve:
    layer: SparseConvolution


@dataclass(eq=False)
class Normalize:
    layer: Any


@dataclass(eq=False)
class Activate:
    function: Callable[[torch.Tensor], torch.Tensor]


@dataclass(eq=False)
class Add:
    """Runs two chains on one input, and adds their features on the sites of the first."""

    first: "Chain"
    second: "Chain"


Chain: TypeAlias = tuple[Convolve | Normalize | Activate | Add, ...]

NORMS = (torch.nn.BatchNorm1d, torch.nn.SyncBatchNorm)
_RELUS = (torch.relu, torch.Tensor.relu, functional.relu, torch.relu_, torch.Tensor.relu_)
_ACTIVATIONS = (functional.leaky_relu, functional.elu, functional.gelu, functional.silu, torch.sigmoid, torch.tanh)
_ADDITIONS = (torch.add, torch.Tensor.add, torch.Tensor.add_)


class _Untraceable(BaseException):
    """Not an Exception, so that a `forward` which catches errors does not take another path."""


def _refuse(*arguments: Any, **keywords: Any) -> NoReturn:
    raise _Untraceable


class _Features(torch.Tensor):
    chain: Chain
    # The step that made the sites of these rows, or None for the input's sites.
    sites: Convolve | None
    # Every stand-in of this trace that is still alive.
    family: "weakref.WeakValueDictionary[int, _Features]"

    @staticmethod
    def of(chain: Chain, sites: Convolve | None, family: Any) -> "_Features":
        made = torch.empty(0).as_subclass(_Features)
        made.chain, made.sites, made.family, family[id(made)] = chain, sites, family, made
        return made

    def then(self, step: Any) -> "_Features":
        return _Features.of((*self.chain, step), self.sites, self.family)

    def plus(self, other: "_Features") -> "_Features":
        shared = sum(mine is theirs for mine, theirs in zip(self.chain, other.chain, strict=False))
        branches = [self.chain[shared:], other.chain[shared:]]
        if self.sites is other.sites:
            branches.sort(key=len, reverse=True)
        return _Features.of((*self.chain[:shared], Add(*branches)), self.sites, self.family)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        (x, *others), options = args, dict(kwargs or {})
        is_in_place = options.pop("inplace", False) or func.__name__.endswith("_")
        if not isinstance(x, _Features) or "out" in options:
            _refuse()
        if func is torch.Tensor.dim:
            return 2
        if func is functional.dropout and not options["training"]:
            return x
        if func in _ADDITIONS and not options and [type(each) for each in others] == [_Features]:
            result = x.plus(others[0])
        elif func in _RELUS + _ACTIVATIONS and not others:
            result = x.then(Activate(torch.relu if func in _RELUS else functools.partial(func, **options)))
        else:
            _refuse()
        if is_in_place:
            x.chain = result.chain
        return x if is_in_place else result


class _Voxels:
    """Passes for a sparse tensor of the class `kind`, but has only its features."""

    __slots__ = ("_features", "_kind")

    def __init__(self, features: _Features, kind: type) -> None:
        self._features, self._kind = features, kind

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._kind

    @property
    def features(self) -> _Features:
        return self._features

    def replace_feature(self, feature: Any) -> "_Voxels":
        if not isinstance(feature, _Features) or feature.sites is not self.features.sites:
            _refuse()
        return _Voxels(feature, self._kind)

    def __add__(self, other: Any) -> "_Voxels":
        return self.replace_feature(self.features + self.replace_feature(other.features).features)

    def __dir__(self) -> list[str]:
        return dir(self._kind)

    __getattr__ = _refuse


def _convolve(layer: SparseConvolution, x: _Voxels, weight: Any, bias: Any) -> _Voxels:
    if weight is not layer.weight or bias is not layer.bias:
        _refuse()
    features = x.features.then(step := Convolve(layer))
    if layer.transposed or not (layer.subm or layer.conv1x1):
        features.sites = step
    return _Voxels(features, x.__class__)


def _on_features(function: Callable[[Any], Any], x: Any) -> Any:
    return x.replace_feature(function(x.features)) if type(x) is _Voxels else function(x)


def _record_calls(twin: Any, module: torch.nn.Module) -> None:
    """Make `twin`, a throwaway copy of `module`, record its work where it would need the data."""
    takes_sparse = type(twin).forward is OnFeatures.forward
    dense_forward: Any = super(OnFeatures, twin).forward if takes_sparse else twin.forward
    is_norm = getattr(dense_forward, "__func__", None) in [kind.forward for kind in NORMS]
    if is_norm and isinstance(twin, NORMS) and twin.running_mean is not None:
        vars(twin)["forward"] = dense_forward = lambda x: x.then(Normalize(module))
    if takes_sparse:
        twin.forward = functools.partial(_on_features, dense_forward)
    if isinstance(module, SparseConvolution):
        twin._apply_weights = functools.partial(_convolve, module)
    if isinstance(module, SparseSequential):
        twin._run_dense = _on_features


def copied(module: torch.nn.Module, *shared: Any) -> torch.nn.Module:
    """Copy all but `shared`, and any Python modules that it refers to, which `deepcopy` would refuse."""
    return copy.deepcopy(module, {id(each): each for each in (*shared, *sys.modules.values())})


def trace(module: torch.nn.Module, kind: type, left_out: list[Any]) -> Chain | None:
    """Return the steps that `module` takes for a sparse tensor of the class `kind`, or None if they are not known.

    `left_out` holds the instances' own `forward` attributes that stand for those of their classes.
    """
    modules, family = list(module.modules()), weakref.WeakValueDictionary[int, _Features]()
    if any(each.training for each in modules) or any(map(internals.has_forward_hooks, modules[1:])):
        return None
    try:
        # A copy takes whatever else the `forward` does.
        twin = copied(module, *module.parameters(), *module.buffers(), *left_out)
        for each, original in zip(twin.modules(), modules, strict=True):
            if each.forward in left_out:
                del vars(each)["forward"]
            _record_calls(each, original)
        before = _attributes(twin)
        chain = _chain_of(twin, _Voxels(_Features.of((), None, family), kind))
        # A `forward` that stores a value on the way, or sets an attribute, has to run as it is.
        return None if family or _attributes(twin) != before else chain
    except (_Untraceable, Exception):
        return None


def _attributes(module: torch.nn.Module) -> list[dict[str, Any]]:
    return [dict(vars(each)) for each in module.modules()]


def _chain_of(twin: torch.nn.Module, x: _Voxels) -> Chain | None:
    out = twin.forward(x)
    has_written_input = bool(x.features.chain)
    return out.features.chain if type(out) is _Voxels and not has_written_input else None
