"""Teaches a sparse U-Net to segment generated street scans, and saves a picture of it labelling one it has not seen.

    python examples/sparse_unet.py [POINTS] [--device cuda]
    torchrun --nproc-per-node 2 examples/sparse_unet.py

POINTS is a scan to label in place of a generated one: a KITTI .bin, a nuScenes .pcd.bin, another raw file, or a NumPy
.npy or .npz file. The picture needs matplotlib.
"""

import argparse
import importlib.util
import os
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from rich.console import Console
from rich.table import Column, Table
from torch import distributed

import phikernels as phi
import phikernels.torch as pt
import phikernels.torch.nn as sparse_nn
from phikernels.core.drafts import drafted
from phikernels.datasets import CLASSES, read_points, street_scene

# In metres along x, y, z; the grid is in cells along z, y, x.
VOXEL_SIZE, ORIGIN, GRID = 0.3, (-48.0, -24.0, -1.05), (48, 160, 320)
FEATURES = 2
CPU = torch.device("cpu")
UNSEEN_SEED = 1_000_000
COLOURS = ("#b8b2a7", "#d9822b", "#2166c4", "#7b3294", "#2f9e44", "#e0194b")


class UNet(torch.nn.Module):
    """One level for each of `widths`. `sparse` is the module of layers: ours, or `spconv.pytorch`."""

    def __init__(
        self, features: int, classes: int, widths: Sequence[int] = (16, 32, 64), sparse: ModuleType = sparse_nn
    ) -> None:
        super().__init__()

        def block(layer: Any, inputs: int, outputs: int, key: str, **window: int) -> Any:
            # Normalising site by site keeps a scan's result independent of its batch, and of the number of processes.
            conv = layer(inputs, outputs, 3, bias=False, indice_key=key, **window)
            return sparse.SparseSequential(conv, torch.nn.LayerNorm(outputs), torch.nn.ReLU())

        self.stem = block(sparse.SubMConv3d, features, widths[0], "level0")
        self.down, self.up, self.merge = (torch.nn.ModuleList() for _ in range(3))
        for level in range(1, len(widths)):
            fine, coarse = widths[level - 1], widths[level]
            strided = block(sparse.SparseConv3d, fine, coarse, f"down{level}", stride=2, padding=1)
            self.down.append(
                sparse.SparseSequential(strided, block(sparse.SubMConv3d, coarse, coarse, f"level{level}"))
            )
            self.up.insert(0, block(sparse.SparseInverseConv3d, coarse, fine, f"down{level}"))
            self.merge.insert(0, block(sparse.SubMConv3d, 2 * fine, fine, f"level{level - 1}"))
        self.head = torch.nn.Linear(widths[0], classes)

    def forward(self, x: Any) -> torch.Tensor:
        """Return class scores for each site of a SparseConvTensor."""
        x, skipped = self.stem(x), []
        for down in self.down:
            skipped.append(x.features)
            x = down(x)
        for up, merge in zip(self.up, self.merge, strict=True):
            x = up(x)
            x = merge(x.replace_feature(torch.cat([x.features, skipped.pop()], dim=1)))
        return self.head(x.features)


class Batch(NamedTuple):
    voxels: sparse_nn.SparseConvTensor
    # Each point's row in `voxels`, or -1 outside the grid.
    rows: torch.Tensor


def voxelized(scans: Sequence[np.ndarray], device: torch.device = CPU) -> Batch:
    """Give each voxel two features: its points' mean height, and a 1 that says that it is occupied."""
    features, indices, rows, earlier = [], [], [], 0
    for number, points in enumerate(scans):
        xyz = torch.from_numpy(points).to(device, torch.float32)
        voxels, inner = pt.voxelize(xyz, voxel_size=VOXEL_SIZE, origin=ORIGIN, grid=GRID)
        rows.append(torch.where(inner < 0, -1, inner + earlier))
        earlier += len(voxels.values)
        features.append(torch.nn.functional.pad(voxels.values[:, 2:3] / 2, (0, 1), value=1))
        voxels.indices[0] = number
        indices.append(voxels.indices.T.int())
    return Batch(sparse_nn.SparseConvTensor(torch.cat(features), torch.cat(indices), GRID, len(scans)), torch.cat(rows))


def scenes(seeds: Sequence[int], points: int, device: torch.device = CPU) -> tuple[Batch, torch.Tensor]:
    scans, labels = zip(*(street_scene(seed, points) for seed in seeds), strict=True)
    return voxelized(scans, device), torch.from_numpy(np.concatenate(labels)).to(device)


def loss_of(model: torch.nn.Module, batch: Batch, labels: torch.Tensor) -> torch.Tensor:
    """Sum over the points in the grid and divide by all the points, so that every scan counts the same."""
    inside = batch.rows >= 0
    scores = model(batch.voxels)[batch.rows[inside]]
    # Poles and pedestrians are a few points in a hundred.
    weights = torch.tensor([5.0 if name in ("pole", "pedestrian") else 1.0 for name in CLASSES], device=labels.device)
    return torch.nn.functional.cross_entropy(scores, labels[inside], weights, reduction="sum") / len(labels)


def train(steps: int, points: int, device: torch.device = CPU) -> UNet:
    """Train a new network. Each process takes a new scan on every step."""
    torch.manual_seed(0)
    model = UNet(FEATURES, len(CLASSES)).to(device)
    is_shared = distributed.is_initialized()
    rank, processes = (distributed.get_rank(), distributed.get_world_size()) if is_shared else (0, 1)
    network = torch.nn.parallel.DistributedDataParallel(model) if is_shared else model
    optimizer = torch.optim.Adam(model.parameters(), lr=0.005)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for step in range(steps):
        optimizer.zero_grad()
        loss = loss_of(network, *scenes([step * processes + rank], points, device))
        loss.backward()
        optimizer.step()
        schedule.step()
        if rank == 0 and (step % 20 == 0 or step == steps - 1):
            print(f"step {step:3}  loss {loss.item():.3f}", flush=True)
    return model


def predict(model: UNet, points: np.ndarray) -> np.ndarray:
    """Return each point's class, or -1 outside the grid."""
    batch = voxelized([points], model.head.weight.device)
    with torch.no_grad():
        classes = model.eval()(batch.voxels).argmax(dim=1)
    return torch.nn.functional.pad(classes, (0, 1), value=-1)[batch.rows].cpu().numpy()


def report(predicted: np.ndarray, labels: np.ndarray) -> None:
    predicted, labels = predicted[predicted >= 0], labels[predicted >= 0]
    table = Table("class", Column("intersection over union", justify="right"), box=None, pad_edge=False)
    for number, name in enumerate(CLASSES):
        found, wanted = predicted == number, labels == number
        table.add_row(name, f"{(found & wanted).sum() / max((found | wanted).sum(), 1):.2f}")
    Console().print(table)
    print(f"accuracy {(predicted == labels).mean():.3f}")


def on_the_ground(points: np.ndarray) -> np.ndarray:
    """Move a scan's most common height, the road's, to z = 0. Centre it too, if it is in a map's coordinates."""
    moved = np.array(points[np.isfinite(points[:, :3]).all(axis=1), :3], np.float64)
    if not len(moved):
        raise phi.InvalidArgumentError("POINTS has no usable points: each has a NaN or infinite coordinate")
    middle = np.quantile(moved, 0.5, axis=0, method="lower")
    if (np.abs(middle[:2]) > np.abs(ORIGIN[:2])).any():
        moved[:, :2] -= middle[:2]
    levels, counts = np.unique(np.floor(moved[:, 2] / 0.1), return_counts=True)
    moved[:, 2] -= (levels[counts.argmax()] + 0.5) * 0.1
    return moved.astype(np.float32)


def draw(points: np.ndarray, panels: dict[str, np.ndarray], path: Path) -> None:
    """Draw one view from above and to the side for each labelling."""
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    x, y, z = points.T
    across, upward = x + 0.35 * y, 0.6 * y + z
    figure = Figure(figsize=(12, 4.2 * len(panels) + 0.6), layout="constrained")
    for axes, (title, labels) in zip(figure.subplots(len(panels), squeeze=False).flat, panels.items(), strict=True):
        shown = np.flatnonzero(labels >= 0)
        far_first = shown[np.argsort(-y[shown])]
        axes.scatter(across[far_first], upward[far_first], 2, np.array(COLOURS)[labels[far_first]], linewidths=0)
        axes.set_title(title, parse_math=False)
        axes.set_aspect("equal")
        axes.set_axis_off()
    legend = [Patch(color=colour, label=name) for name, colour in zip(CLASSES, COLOURS, strict=True)]
    figure.legend(handles=legend, loc="outside lower center", ncols=len(CLASSES), frameon=False)
    with drafted(path) as draft:
        figure.savefig(draft, dpi=130, format=picture_format(path))


def picture_format(path: Path) -> str:
    return path.suffix[1:].lower() or "png"


def training_device(name: str) -> torch.device:
    """Parse --device. Under torchrun, plain `cuda` gives each process a GPU of its own."""
    kind, _, number = name.lower().partition(":")
    if name.lower() == "cpu":
        return CPU
    if kind not in ("cuda", "gpu") or not (number or "0").isdecimal():
        raise argparse.ArgumentTypeError(f"must be cpu, cuda or cuda:N, got {name!r}")
    index = int(number or os.environ.get("LOCAL_RANK", "0"))
    if index >= torch.cuda.device_count():
        raise argparse.ArgumentTypeError(f"there is no cuda:{index}: torch finds {torch.cuda.device_count()} GPUs")
    return torch.device("cuda", index)


def parse_arguments() -> argparse.Namespace:
    """Read the arguments and the scan, so that a mistake is found before the training."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scan", metavar="POINTS", nargs="?")
    parser.add_argument("--columns", type=int, metavar="N", help="values for each point (default 4 in a raw file)")
    parser.add_argument("--dtype", help="the type of a raw file's values (default float32)")
    parser.add_argument("--device", type=training_device, default=CPU, help="cpu (the default), cuda or cuda:N")
    parser.add_argument("--steps", type=int, default=200, help="training steps (default 200)")
    parser.add_argument("--scene-points", type=int, default=40_000, help="points in a generated scan (default 40000)")
    parser.add_argument("--picture", type=Path, default="segmentation.png", help="default segmentation.png")
    arguments = parser.parse_args()
    if min(arguments.steps, arguments.scene_points) < 1:
        parser.error("--steps and --scene-points must be at least 1")
    if not arguments.scan and (arguments.columns or arguments.dtype):
        parser.error("--columns and --dtype describe a POINTS file, and none was given")
    if arguments.picture.is_dir() or not os.access(f"{arguments.picture.parent}/.", os.W_OK):
        parser.error(f"--picture must be a file in a folder that exists and is writable, got {arguments.picture}")
    if not importlib.util.find_spec("matplotlib"):
        parser.error("the picture needs matplotlib: pip install 'phikernels[examples]'")
    from matplotlib.backend_bases import FigureCanvasBase

    if picture_format(arguments.picture) not in (formats := FigureCanvasBase.get_supported_filetypes()):
        parser.error(f"--picture must end in one of {', '.join(formats)}; got {arguments.picture}")
    try:
        # Refuses a GPU that torch can use and phikernels cannot, with the reason.
        phi.tensor([0.0], place=str(arguments.device))
        layout = {"columns": arguments.columns, "dtype": arguments.dtype}
        arguments.points = on_the_ground(read_points(arguments.scan, **layout)) if arguments.scan else None
    except phi.PhiError as error:
        parser.error(str(error))
    return arguments


def main() -> None:
    arguments = parse_arguments()
    if arguments.device != CPU:
        torch.cuda.set_device(arguments.device)
    if distributed.is_torchelastic_launched():
        distributed.init_process_group("gloo" if arguments.device == CPU else "nccl")
    model = train(arguments.steps, arguments.scene_points, arguments.device)
    if distributed.is_initialized():
        rank = distributed.get_rank()
        distributed.destroy_process_group()
        if rank:
            return

    points, labels = street_scene(UNSEEN_SEED, arguments.scene_points)
    predicted = predict(model, points)
    report(predicted, labels)
    panels = {"Predicted": predicted, "True": np.where(predicted >= 0, labels, -1)}
    if arguments.points is not None:
        points = arguments.points
        predicted = predict(model, points)
        print(f"{(predicted >= 0).sum():,} of the scan's {len(points):,} points are within the grid")
        panels = {f"Predicted for {Path(arguments.scan).name}": predicted}
    try:
        draw(points, panels, arguments.picture)
    except OSError as error:
        raise SystemExit(f"cannot save the picture: {error}") from None
    print(f"saved {arguments.picture}")


if __name__ == "__main__":
    main()
