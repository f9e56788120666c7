"""A small sparse network that learns which cells of a map hold an obstacle.

The scan supplies its own labels: a cell is an obstacle if something in it stands well above the ground around it.
The network never sees a height, and has to tell from the shape of the surfaces.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

import phikernels as phi
from phikernels.cli.demo.pillars import Pillars, find_pillars
from phikernels.cli.demo.recorder import Recorder

# In metres. Pooling halves the grid, so a map cell is two voxels wide.
VOXEL = 0.2
CELL = 2 * VOXEL
# An obstacle's top is at least this many cells above the ground.
OBSTACLE_LEVELS = 2
CHANNELS = 16
LEARNING_RATE = 0.02


class Prediction(NamedTuple):
    """For each map cell, its x and y, the network's verdict and the label; and the mean loss."""

    cells: NDArray[np.int64]
    obstacles: NDArray[np.bool_]
    labels: NDArray[np.bool_]
    loss: float


class ObstacleNetwork:
    def __init__(self, xyz: NDArray[np.float32], place: phi.Place) -> None:
        # As z, y, x, which makes height the grid's last axis, and so the one along which sorted sites run.
        points = np.ascontiguousarray(xyz[:, ::-1])
        low, high = np.floor(points.min(axis=0) / CELL) - 1, np.floor(points.max(axis=0) / CELL) + 2
        self.origin = tuple(CELL * float(cell) for cell in low)
        self.grid = tuple(2 * int(cells) for cells in (high - low)[::-1])
        self.points = phi.tensor(points, place=place)
        self.pillars: Pillars | None = None

        rng = np.random.default_rng(0)
        shapes = [(3, 3, 3, 4, CHANNELS), (3, 3, 3, CHANNELS, CHANNELS), (CHANNELS,)]
        self.weights = [rng.normal(0, np.prod(shape[:4]) ** -0.5, shape).astype(np.float32) for shape in shapes]
        self.optimizer = Adam(self.weights)

    def train(self, run: Recorder) -> Prediction:
        """Run forward and backward, and update the weights. Return what the forward pass found."""
        stem, block = (phi.tensor(kernel, place=self.points.place) for kernel in self.weights[:2])
        head = self.weights[2]

        geometry = {"voxel_size": VOXEL, "origin": self.origin, "grid": self.grid}
        voxels, _ = run.call("points to voxels", "voxelize", self.points, **geometry)
        (first, _), first_back = run.vjp("first layer", "sparse_conv3d", self._features(voxels), stem, subm=True)
        active, active_back = run.vjp("activation", "relu", first)
        (second, _), second_back = run.vjp("second layer", "sparse_conv3d", active, block, subm=True)
        summed, summed_back = run.vjp("skip connection", "add", active, second)
        (pooled, _), pooled_back = run.vjp("halve the grid", "sparse_maxpool", summed, kernel_sizes=2)
        pillars = self.pillars = self.pillars or find_pillars(pooled)
        stacks = phi.ragged(pooled.values, offsets=pillars.offsets)
        (cells, _), cells_back = run.vjp("voxels to map cells", "sequence_pool", stacks, pooltype="MAX")
        edges = pillars.sources, pillars.destinations
        (nearby, _), nearby_back = run.vjp("average the neighbours", "graph_send_recv", cells, *edges, pool_type="MEAN")
        # Each NaN counts once and loses ties, so empty cells have no vote.
        ground, _ = run.call("vote on the ground level", "mode", pillars.floors_around)

        features = cells.numpy() + nearby.numpy()
        # Not `@`, after which BLAS threads spin on the cores that the next kernel is timed on.
        logits = np.einsum("nc,c->n", features, head)
        labels = pillars.tops - ground.numpy() >= OBSTACLE_LEVELS
        losses = np.logaddexp(0, np.where(labels, -logits, logits))
        # Of the summed loss: Adam ignores the scale, and gradients near 1 are a sharper test than tiny ones.
        logits_grad = (1 + np.tanh(logits / 2)) / 2 - labels
        features_grad = phi.tensor(np.outer(logits_grad, head), place=self.points.place)

        from_nearby, _, _ = nearby_back(features_grad)
        (stacks_grad,) = cells_back(run.call("join two gradients", "add", features_grad, from_nearby))
        (summed_grad,) = pooled_back(stacks_grad)
        from_skip, second_grad = summed_back(summed_grad)
        from_second, block_grad = second_back(second_grad)
        (first_grad,) = active_back(run.call("join two gradients", "add", from_skip, from_second))
        _, stem_grad = first_back(first_grad)

        self.optimizer.step([stem_grad.numpy(), block_grad.numpy(), np.einsum("n,nc->c", logits_grad, features)])
        return Prediction(pillars.cells, logits > 0, labels, float(losses.mean()))

    def _features(self, voxels: phi.Tensor) -> phi.Tensor:
        """Give each voxel the position of its mean point within it, and a 1 that says that it is occupied."""
        within = (voxels.values.numpy() - self.origin) / VOXEL - voxels.indices.numpy()[:0:-1].T - 0.5
        return voxels.with_values(np.column_stack([within, np.ones(len(within))]).astype(np.float32, order="C"))


class Adam:
    """Updates `weights` in place. Its memory is short, to suit a run of a few steps."""

    MEAN_DECAY, SQUARE_DECAY = 0.7, 0.99

    def __init__(self, weights: list[NDArray[np.float32]]) -> None:
        self.state = [(weight, np.zeros_like(weight), np.zeros_like(weight)) for weight in weights]
        self.steps = 0

    def step(self, gradients: list[NDArray[np.float32]]) -> None:
        self.steps += 1
        for (weight, mean, square), gradient in zip(self.state, gradients, strict=True):
            mean += (1 - self.MEAN_DECAY) * (gradient - mean)
            square += (1 - self.SQUARE_DECAY) * (gradient**2 - square)
            spread = np.sqrt(square / (1 - self.SQUARE_DECAY**self.steps)) + 1e-8
            weight -= LEARNING_RATE * mean / (1 - self.MEAN_DECAY**self.steps) / spread
