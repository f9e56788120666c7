"""Describes the two products that a sparse convolution and its gradients are made of."""

import abc
from typing import NamedTuple

from phikernels import Context, Meta, Tensor
from phikernels_cuda import runtime
from phikernels_cuda.primitives.common import accumulator
from phikernels_cuda.primitives.pairs import Pairs, opposite
from phikernels_cuda.runtime import Array
from phikernels_cuda.runtime.programs import Launch, constant

RUN_UNIT = constant("primitives/convolution/runs.cuh", "RUN_UNIT")
# The partial sums of one tap's runs are added one after another, so this bounds that sum's error.
MOST_RUNS = 2048
# Older GPUs have no asynchronous copies, and no tensor cores for bfloat16 or TF32.
TENSOR_DTYPES, TENSOR_CAPABILITY = ("float16", "bfloat16", "float32"), 80


class Channels(NamedTuple):
    """For each group, `depth` channels are read and `width` channels are written."""

    groups: int
    depth: int
    width: int


class Weights(NamedTuple):
    data: Array
    tap_stride: int
    group_stride: int
    depth_stride: int
    width_stride: int


class Output(NamedTuple):
    """Where a product is written, after a bias and a residual are added and ReLU is applied."""

    data: Array
    bias: Array | None = None
    residual: Array | None = None
    relu: bool = False


class Runs(NamedTuple):
    sources: Array
    targets: Array
    tap_starts: Array
    taps: int
    wanted: int


class Layer(NamedTuple):
    """A kernel applied along `pairs`, towards the rows of `side`. If `transposed`, it maps output to input channels."""

    kernel: Tensor
    groups: int
    pairs: Pairs
    side: int
    transposed: bool = False

    @property
    def channels(self) -> Channels:
        _, _, _, depth, width = self.kernel.shape
        width //= self.groups
        return Channels(self.groups, width, depth) if self.transposed else Channels(self.groups, depth, width)

    def weights_in(self, kernel: Array) -> Weights:
        """Describe the kernel's array, or a copy of it. It is packed first only if its taps are not evenly spaced."""
        size, shape = kernel.dtype.itemsize, kernel.shape
        *spacings, depth_stride, width_stride = kernel.strides
        taps_apart, tap_stride = 1, None
        for axis in (2, 1, 0):
            if shape[axis] > 1:
                tap_stride = spacings[axis] if tap_stride is None else tap_stride
                if kernel.size and spacings[axis] != taps_apart * tap_stride:
                    return self.weights_in(runtime.copy(kernel))
                taps_apart *= shape[axis]
        group_stride = shape[4] // self.groups * width_stride
        if self.transposed:
            depth_stride, width_stride = width_stride, depth_stride
        return Weights(
            kernel, (tap_stride or 0) // size, group_stride // size, depth_stride // size, width_stride // size
        )

    def backward(self) -> "Layer":
        """Return the layer that takes the gradient of this one's output to the gradient of its input."""
        return self._replace(side=opposite(self.side), transposed=not self.transposed)


class Method(abc.ABC):
    """One way to compute the products. Neither is asked for an empty result."""

    @abc.abstractmethod
    def write_product(self, ctx: Context, layer: Layer, x: Array, out: Output) -> None:
        """Apply the layer to `x`."""

    @abc.abstractmethod
    def write_kernel_grad(self, ctx: Context, layer: Layer, x: Array, out_grad: Array, grad: Array) -> None:
        """Sum, for each tap, the outer products of its pairs' rows."""


class Variant(Method):
    """A method other than the default. It takes one group, in TENSOR_DTYPES, on GPUs of TENSOR_CAPABILITY."""

    @property
    @abc.abstractmethod
    def name(self) -> str: ...

    @abc.abstractmethod
    def refusal(self, kernel: Meta) -> str | None:
        """Say why it cannot take a layer with this kernel, if it cannot."""


def sum_in_runs(
    launch: Launch, name: str, threads_per_run: int, wanted: int, layer: Layer, x: Array, out_grad: Array, grad: Array
) -> None:
    """Write the kernel's gradient with the CUDA kernel `name`, which sums each of about `wanted` runs of pairs."""
    lists, taps = layer.pairs.by_tap(), layer.pairs.taps
    runs = Runs(
        lists.rows_of(opposite(layer.side)), lists.rows_of(layer.side), lists.starts, taps, min(wanted, MOST_RUNS)
    )
    most = min(runs.wanted, runs.sources.size // RUN_UNIT) + taps
    partials = runtime.empty((most, grad.size // taps), accumulator(x.dtype))
    launch(name, most * threads_per_run, layer.channels, runs, x, out_grad, partials)
    launch("add_runs", grad.size, runs, partials, grad.size // taps, grad)
