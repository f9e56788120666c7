"""Random valid calls of every op, drawn from a `random.Random`, which Hypothesis can supply."""

import math
import random
from dataclasses import dataclass, replace

import numpy as np
from hypothesis import strategies as st
from ops.support import FLOATS, INF, NAN, on_reference

import phikernels as phi
from phikernels.dispatcher.calls import as_tuple
from phikernels.gradients import gradient_call, gradient_op
from phikernels.registry.discovery import find_op

# Either side of each vector length.
WIDTHS = (1, 2, 3, 4, 5, 8, 9, 16, 17, 33)
WITH_INTEGERS = ("graph_send_recv", "mode")


@dataclass(frozen=True)
class Call:
    op: str
    tensors: dict
    attrs: dict

    def run(self):
        return phi.dispatch(self.op, *self.tensors.values(), **self.attrs)

    def with_argument(self, name, value):
        if name in self.tensors:
            return replace(self, tensors=self.tensors | {name: value})
        return replace(self, attrs=self.attrs | {name: value})

    def map_tensors(self, change):
        return replace(self, tensors={name: change(value) for name, value in self.tensors.items()})


class Draw:
    """`style` is "coarse" (exact values, many ties), "special" (NaN and infinities too) or "smooth" (no ties)."""

    def __init__(self, pick, dtype, style="coarse"):
        self.pick, self.dtype, self.style = pick, np.dtype(dtype), style
        self.rng = np.random.default_rng(pick.randint(0, 2**16))

    def values(self, *shape):
        if self.style == "smooth":
            return self.rng.normal(size=shape).astype(self.dtype)
        return np.asarray(self.rng.integers(-4, 5, shape) / (1 if self.dtype.kind == "i" else 2)).astype(self.dtype)

    def features(self, *shape):
        values = self.values(*shape)
        if self.style == "special" and self.dtype.kind != "i":
            chosen = self.rng.random(shape) < 0.1
            values[chosen] = self.rng.choice([NAN, INF, -INF, -0.0], np.count_nonzero(chosen))
        return values

    def size(self, most):
        return self.pick.randint(2 if self.style == "smooth" else 0, most)

    def trailing(self):
        width = self.pick.choice(WIDTHS)
        return self.pick.choice([(width,), (width,), (width,), (), (2, width), (2, 1, 3), (0,)])

    def index(self, values):
        return np.asarray(values).astype(self.pick.choice(["int32", "int64"]))

    def triple(self, least, most):
        return tuple(self.pick.randint(least, most) for _ in range(3))

    def window(self):
        """A grid, kernel sizes, and attributes under which the kernel fits the grid."""
        sizes, paddings, dilations = self.triple(1, 3), self.triple(0, 2), self.triple(1, 2)
        spans = [gap * (size - 1) + 1 - 2 * pad for size, pad, gap in zip(sizes, paddings, dilations, strict=True)]
        grid = (self.pick.randint(1, 2), *(max(span, 1) + self.pick.randint(0, 3) for span in spans))
        return grid, sizes, {"paddings": paddings, "dilations": dilations, "strides": self.triple(1, 3)}

    def voxels(self, grid, channels):
        cells = self.rng.permutation(math.prod(grid))[: self.size(40)]
        sites = np.unravel_index(np.sort(cells) if self.pick.randint(0, 1) else cells, grid)
        return phi.sparse_coo(self.index(sites), self.features(len(cells), channels), (*grid, channels))

    def kernel(self, sizes):
        """A kernel, its groups, and the channels that it takes."""
        groups = self.pick.choice([1, 1, 2, 3, 8])
        inward, outward = (self.pick.choice(WIDTHS if groups == 1 else [1, 1, 2, 5]) for _ in range(2))
        return self.values(*sizes, inward, outward * groups), groups, inward * groups

    def sequences(self):
        lengths = self.rng.choice([0, 1, 2, 3, 7, 20], self.pick.randint(1, 6)).tolist()
        split = self.pick.randint(0, len(lengths))
        levels = self.pick.choice([[lengths], [[split, len(lengths) - split], lengths]])
        return phi.ragged(self.features(sum(lengths), *self.trailing()), lengths=levels)

    def edges(self, nodes):
        out_size = self.pick.choice([None, self.size(9)])
        rows = nodes if out_size is None else out_size
        count = self.size(40) if nodes and rows else 0
        pairs = self.rng.integers(0, [[nodes or 1], [rows or 1]], (2, count))
        # A repeated edge ties with itself.
        src, dst = np.unique(pairs, axis=1) if self.style == "smooth" else pairs
        attrs = {"pool_type": self.pick.choice(["SUM", "MEAN", "MIN", "MAX"]), "out_size": out_size}
        return {"src_index": self.index(src), "dst_index": self.index(dst)}, attrs

    def any_layout(self):
        layout = self.pick.choice(["dense", "sparse", "ragged"])
        if layout == "sparse":
            return self.voxels((1, 3, 3, 4), self.pick.choice(WIDTHS))
        return self.sequences() if layout == "ragged" else phi.tensor(self.features(self.size(9), *self.trailing()))


def sparse_conv3d(draw):
    grid, sizes, attrs = draw.window()
    if draw.pick.randint(0, 1):
        sizes, attrs = tuple(size | 1 for size in sizes), {"dilations": attrs["dilations"], "subm": True}
    kernel, groups, channels = draw.kernel(sizes)
    return {"x": draw.voxels(grid, channels), "kernel": kernel}, attrs | {"groups": groups}


def sparse_conv3d_inverse(draw):
    grid, sizes, attrs = draw.window()
    kernel, groups, channels = draw.kernel(sizes)
    target = draw.voxels(grid, 1)
    with on_reference():
        coarse, _ = phi.ops.sparse_maxpool(target, kernel_sizes=sizes, **attrs)
    x = coarse.with_values(draw.features(len(coarse.data), channels))
    return {"x": x, "kernel": kernel, "target": target}, attrs | {"groups": groups}


def sparse_maxpool(draw):
    grid, sizes, attrs = draw.window()
    return {"x": draw.voxels(grid, draw.pick.choice(WIDTHS))}, attrs | {"kernel_sizes": sizes}


def graph_send_recv(draw):
    x = draw.features(draw.size(9), *draw.trailing())
    edges, attrs = draw.edges(len(x))
    return {"x": x} | edges, attrs


def graph_send_ue_recv(draw):
    tensors, attrs = graph_send_recv(draw)
    x = tensors.pop("x")
    heads = x.shape[1 : draw.pick.randint(1, 2)]
    return {"x": x, "weight": draw.values(len(tensors["src_index"]), *heads)} | tensors, attrs


def mode(draw):
    shape = [draw.size(3) for _ in range(draw.pick.randint(0, 4))]
    axis = draw.pick.randint(-len(shape), len(shape) - 1) if shape else -1
    if shape:
        shape[axis] = draw.pick.choice([1, 2, 5, 16, 17, 33, 70])
    return {"x": draw.features(*shape)}, {"axis": axis, "keepdim": bool(draw.pick.randint(0, 1))}


def sequence_pool(draw):
    pooltype = draw.pick.choice(["SUM", "AVERAGE", "SQRT", "MAX", "FIRST", "LAST"])
    return {"x": draw.sequences()}, {"pooltype": pooltype, "pad_value": draw.pick.choice([0.0, -1.5])}


def segment_softmax(draw):
    x, segments = draw.features(draw.size(30), *draw.trailing()), draw.pick.randint(1, 7)
    return {"x": x, "segment_ids": draw.index(draw.rng.integers(0, segments, len(x)))}, {"num_segments": segments}


def voxelize(draw):
    sizes = tuple(draw.pick.choice([0.3, 1.0, 2.5]) for _ in range(3))
    attrs = {"voxel_size": sizes, "origin": draw.triple(-3, 0), "grid": draw.triple(1, 8)}
    return {"points": draw.features(draw.size(60), draw.pick.randint(3, 5))}, attrs


def relu(draw):
    return {"x": draw.any_layout()}, {}


def add(draw):
    x = draw.any_layout()
    return {"x": x, "y": x.with_values(draw.features(*x.data.shape))}, {}


MAKERS = [sparse_conv3d, sparse_conv3d_inverse, sparse_maxpool, graph_send_recv, graph_send_ue_recv, mode]
MAKERS += [sequence_pool, segment_softmax, voxelize, relu, add]
FORWARD = {maker.__name__: maker for maker in MAKERS}
DIFFERENTIABLE = [op for op in FORWARD if find_op(op).grad]
EVERY_OP = [*FORWARD, *(find_op(op).grad for op in DIFFERENTIABLE)]


def dtypes_of(op):
    return (*FLOATS, "int32", "int64") if op.removesuffix("_grad") in WITH_INTEGERS else FLOATS


def make_call(op, draw):
    """A gradient op gets what the reference backend's forward pass returned."""
    forward = find_op(op.removesuffix("_grad"))
    call = Call(forward.name, *FORWARD[forward.name](draw))
    if op == forward.name:
        return call
    with on_reference():
        outputs = as_tuple(call.run())
    named = call.tensors | dict(zip(forward.outputs, outputs, strict=True))
    backward = gradient_op(forward)
    tensors, attrs = gradient_call(backward, named | {"out_grad": draw.values(*outputs[0].data.shape)}, call.attrs)
    return Call(op, dict(zip(backward.inputs, tensors, strict=True)), attrs)


def seeded_calls(op, count, dtype="float32", style="coarse"):
    """Calls in which no tensor is empty."""
    pick = random.Random(op)
    while count:
        call = make_call(op, Draw(pick, dtype, style))
        if all(value is None or phi.tensor(value).data.size for value in call.tensors.values()):
            count -= 1
            yield call


@st.composite
def calls_of(choose, op, dtypes=None, styles=("coarse", "special")):
    dtype, style = choose(st.sampled_from(dtypes or dtypes_of(op))), choose(st.sampled_from(styles))
    return make_call(op, Draw(choose(st.randoms(use_true_random=True)), dtype, style))
