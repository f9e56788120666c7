"""The rows of each table, with the least ratio to the fastest peer that each phase aims for."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from tools.benchmark import (
    backbones,
    deployed,
    gpu_models,
    graphs,
    language,
    modes,
    neighbours,
    overhead,
    sequences,
    small_calls,
    sparse,
    training,
    unedited,
)
from tools.benchmark.inputs import Inputs, power_law_graph
from tools.benchmark.races import Race


class Row(NamedTuple):
    title: str
    make: Callable[[Inputs], Race]


def _row(title: str, race: Callable[..., Race], *aims: float | None, step: float | None = None, **settings: Any) -> Row:
    """Make a row whose `aims` are for the phases cold, warm and backward."""
    phases = zip(("step", "cold", "warm", "backward"), (step, *aims), strict=False)
    targets = {phase: aim for phase, aim in phases if aim}
    return Row(title, lambda inputs: race(title, inputs, targets, **settings))


def _modes(*aims: float | None) -> Iterator[Row]:
    for axis in (1, 0):
        yield _row(f"Mode, axis {axis}, 256 values", modes.race, *aims, axis=axis, choices=256)
        yield _row(f"Mode, axis {axis}, distinct", modes.race, *aims, axis=axis, choices=None)


def main(with_paddle: bool) -> Iterator[Row]:
    layer = partial(sparse.race, with_paddle=with_paddle)
    yield _row("Submanifold conv, 16 channels", layer, 12, 5, 5, width=16)
    yield _row("Submanifold conv, 64 channels", layer, 5, 2.5, 2.5, width=64)
    yield _row("Submanifold conv, 128 channels", layer, 2.7, 2, 1.9, width=128)
    yield _row("Stride-2 conv, 64 channels", layer, 3.5, 2.3, 2.3, stride=2)
    yield _row("Max-pool, 64 channels", layer, 8, 8, 5, stride=2, pool=True)
    yield _row("Graph SUM", graphs.race, 4, 1, 5, reduce="sum")
    yield _row("Graph MEAN", graphs.race, 3.5, 1.3, 5, reduce="mean")
    yield _row("Graph MAX", graphs.race, 12, 2, 30, reduce="max")
    yield _row("Sequence SUM", sequences.race, None, 1, 1.3, reduce="sum")
    yield _row("Sequence MAX", sequences.race, None, 7, 8, reduce="max")
    yield from _modes(8, None, 1)
    yield _row("Neighbours within 0.2 m", neighbours.radius, 2)
    yield _row("16 nearest neighbours", neighbours.nearest, 1.5)
    yield _row("Radius graph of 128 molecules", neighbours.molecules, 2)
    yield _row("2,048 farthest points", neighbours.farthest, 5)
    yield _row("Empty kernel", overhead.race, None, 2)
    yield _row("A plugin's op from PyTorch", small_calls.plugin_op, None, 1, step=1)
    yield _row("Small scatter, 100 x 16", small_calls.scatter_sum, step=0.6, shape=(100, 16), rows=40)
    yield _row("Small scatter, 9,000 x 64", small_calls.scatter_sum, step=1.4, shape=(9000, 64), rows=3000)
    narrow = partial(small_calls.scatter_sum, peer="scatter_add")
    yield _row("Narrow scatter, 100,000 x 8", narrow, step=1, shape=(100_000, 8), rows=10_000)
    yield _row("Narrow scatter, 12,000 x 3", narrow, step=1, shape=(12_000, 3), rows=3000)
    yield _row("Scatter under vmap, 256 x 100 x 16", small_calls.batched_scatter, None, 0.5)
    yield _row("Training step, GCN on molecules", small_calls.molecules, step=1.4)
    yield _row("distilgpt2 with one kernel", language.one_kernel, step=0.9)
    yield _row("Training step, sparse U-Net", training.unet)
    yield _row("Training step, GCN", training.gcn)
    # These come last, because PyG stays adapted once `compat` has been installed.
    for name, aim in {"GCN": 8, "SAGE": 5, "GAT": 5, "SAGE with max": 6}.items():
        yield _row(f"Unedited PyG, {name}", unedited.layers, step=aim, layer=name)
        yield _row(f"Unedited PyG, {name}, molecules", unedited.layers, step=0.95, layer=name, on_molecules=True)
    yield _row("Unedited PyG, SchNet with forces", unedited.schnet, step=1.3)


def models() -> Iterator[Row]:
    """List networks with the shapes of published backbones. Their targets are for one thread."""
    yield _row("Training step, SECOND", backbones.training, step=2.3, network="Second")
    yield _row("Training step, CenterPoint", backbones.training, step=1.8, network="CenterPoint")
    yield _row("Training step, Part-A2's U-Net", backbones.training, step=2.2, network="PartA2")
    yield _row("Training step, MMDetection3D's encoder", backbones.training, step=1.7, network="MMDetectionEncoder")
    yield _row("Training step, SpUNet", backbones.training, step=1.4, network="SpUNet")
    yield _row("Training step, PillarNet", backbones.training, step=1.1, network="PillarNet")
    yield _row("Inference, CenterPoint, folded", backbones.inference, step=2.2, network="CenterPoint")
    yield _row("Inference, CenterPoint, in onnxruntime", deployed.race, step=1, network="CenterPoint")
    yield _row("PointToVoxel", backbones.voxelizer, 1)


def variants() -> Iterator[Row]:
    """Inputs beside the main table's, where a kernel that was tuned for it might fall off a cliff."""
    yield _row("Submanifold conv, shuffled sites", sparse.race, shuffled=True)
    yield _row("Stride-2 conv, shuffled sites", sparse.race, stride=2, shuffled=True)
    yield _row("Max-pool, shuffled sites", sparse.race, stride=2, pool=True, shuffled=True)
    changes: dict[str, dict[str, Any]] = {f"width {width}": {"width": width} for width in (3, 17, 96)}
    for name, change in (changes | {"float64": {"dtype": "float64"}}).items():
        yield _row(f"Submanifold conv, {name}", sparse.race, **change)
        yield _row(f"Max-pool, {name}", sparse.race, stride=2, pool=True, **change)
        yield _row(f"Graph SUM, {name}", graphs.race, reduce="sum", **change)
        yield _row(f"Sequence SUM, {name}", sequences.race, reduce="sum", **change)
    yield _row("Submanifold conv, bfloat16", sparse.race, dtype="bfloat16")
    yield _row("Mode, float64", modes.race, axis=1, choices=256, dtype="float64")


def _large_graph(scale: float) -> Any:
    return power_law_graph(int(1e6 * scale), int(16e6 * scale))


def gpu() -> Iterator[Row]:
    """List the rows that matter most first, since time on a GPU may run out."""
    for trains, half, network in itertools.product((True, False), (True, False), ("PartA2", "CenterPoint")):
        title = f"{'Training step' if trains else 'Inference'}, {network}, {'float16' if half else 'TF32'}"
        yield _row(title, gpu_models.race, step=1.3, network=network, half=half, trains=trains)
    for dtype in ("float32", "float16"):
        for batch in (1, 8):
            layer, detail = partial(sparse.race, dtype=dtype, batch=batch), f"{dtype}, batch {batch}"
            for width in (16, 64, 128):
                yield _row(f"Submanifold conv, {width} channels, {detail}", layer, 1.5, 1.1, 1.1, width=width)
            yield _row(f"Stride-2 conv, {detail}", layer, 1.5, 1.1, 1.1, stride=2)
        yield _row(f"Graph SUM, {dtype}", graphs.race, 1, 1.1, reduce="sum", dtype=dtype)
        for width in (1, 64, 512):
            yield _row(
                f"Sequence SUM, width {width}, {dtype}", sequences.race, None, 2, reduce="sum", width=width, dtype=dtype
            )
    yield _row("Max-pool", sparse.race, 1.5, 1.1, 1.1, stride=2, pool=True)
    yield _row("Graph MEAN", graphs.race, 1, 1.1, reduce="mean")
    yield _row("Graph MAX", graphs.race, 1, 1.1, reduce="max")
    yield _row("Graph SUM, 16M power-law edges", graphs.race, 1, 1.1, reduce="sum", edges=_large_graph)
    yield _row("Sequence MAX", sequences.race, None, 2, reduce="max")
    yield from _modes(2)
