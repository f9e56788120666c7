"""Networks with the layer shapes of published sparse backbones, for timing whole training steps.

Each class takes the module of sparse layers, ours or `spconv.pytorch`, and maps a SparseConvTensor to the sites and the
features of its output.
"""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn


class Blocks:
    """Builds convolutions that are followed by BatchNorm, from one module of layers."""

    def __init__(self, sparse: ModuleType, axes: int = 3) -> None:
        self.sparse, self.axes = sparse, axes

    def conv(
        self, kind: str, inputs: int, outputs: int, key: str, size: Any = 3, relu: bool = True, **more: Any
    ) -> Any:
        layer = getattr(self.sparse, f"{kind}Conv{self.axes}d")(
            inputs, outputs, size, bias=False, indice_key=key, **more
        )
        return self.sparse.SparseSequential(layer, nn.BatchNorm1d(outputs), *[nn.ReLU()] * relu)

    def level(self, inputs: int, outputs: int, key: str, count: int, residual: bool) -> list[Any]:
        """Make `count` blocks that keep their sites."""
        widths = [inputs, *[outputs] * (count - 1)]
        return [Residual(self, n, outputs, key) if residual else self.conv("SubM", n, outputs, key) for n in widths]


class Residual(nn.Module):
    def __init__(self, blocks: Blocks, inputs: int, outputs: int, key: str) -> None:
        super().__init__()
        self.first = blocks.conv("SubM", inputs, outputs, key)
        self.second = blocks.conv("SubM", outputs, outputs, key, relu=False)
        self.skip = nn.Identity() if inputs == outputs else blocks.conv("SubM", inputs, outputs, f"{key}.1", 1, False)

    def forward(self, x: Any) -> Any:
        out = self.second(self.first(x))
        return out.replace_feature(torch.relu(out.features + self.skip(x).features))


class Second(nn.Module):
    """SECOND's encoder: four levels, each at half the resolution of the last, and a step that halves the height."""

    features = 4
    # In metres along x, y, z.
    voxel_size: Sequence[float] = (0.05, 0.05, 0.1)
    # The network sees every `thinning`-th point of a scan.
    thinning = 1
    widths: Sequence[int] = (16, 32, 64, 64)
    residual = False

    def __init__(self, sparse: ModuleType) -> None:
        super().__init__()
        self.blocks, self.levels = Blocks(sparse), nn.ModuleList()
        for number, width in enumerate(self.widths):
            if number == 0:
                entry = self.blocks.conv("SubM", self.features, width, "level0")
            else:
                window: dict[str, Any] = {"stride": 2, "padding": (0, 1, 1) if number == 3 else 1}
                entry = self.blocks.conv("Sparse", self.widths[number - 1], width, f"down{number}", **window)
            count = 2 if number or self.residual else 1
            body = self.blocks.level(width, width, f"level{number}", count, self.residual)
            self.levels.append(nn.Sequential(entry, *body))
        self.flatten = self.blocks.conv("Sparse", self.widths[-1], 128, "flatten", (3, 1, 1), stride=(2, 1, 1))

    def encode(self, x: Any) -> list[Any]:
        """Return the output of each level, and then the flattened one."""
        outputs = []
        for level in (*self.levels, self.flatten):
            outputs.append(x := level(x))
        return outputs

    def forward(self, x: Any) -> tuple[Tensor, Tensor]:
        out = self.encode(x)[-1]
        return out.indices, out.features


class CenterPoint(Second):
    thinning, widths, residual = 2, (16, 32, 64, 128), True


class MMDetectionEncoder(CenterPoint):
    """CenterPoint's layers on coarser voxels, ending in a dense map."""

    voxel_size = (0.1, 0.1, 0.1)

    def forward(self, x: Any) -> tuple[Tensor, Tensor]:
        return _every_cell(self.encode(x)[-1].dense())


class PartA2(Second):
    """SECOND's encoder, and a decoder that returns to the input's sites."""

    thinning = 2

    def __init__(self, sparse: ModuleType) -> None:
        super().__init__(sparse)
        self.lateral, self.merge, self.up = (nn.ModuleList() for _ in range(3))
        for number, width in enumerate(self.widths):
            key = f"level{number}"
            self.lateral.append(Residual(self.blocks, width, width, key))
            self.merge.append(self.blocks.conv("SubM", 2 * width, width, key))
            up = (
                ("SparseInverse", width, self.widths[number - 1], f"down{number}")
                if number
                else ("SubM", width, width, key)
            )
            self.up.append(self.blocks.conv(*up))

    def forward(self, x: Any) -> tuple[Tensor, Tensor]:
        *levels, _ = self.encode(x)
        x = levels[-1]
        for number in reversed(range(len(levels))):
            beside = self.lateral[number](levels[number])
            both = torch.cat([x.features, beside.features], dim=1)
            merged = self.merge[number](beside.replace_feature(both))
            x = self.up[number](merged.replace_feature(merged.features + both.unflatten(1, (-1, 2)).sum(2)))
        return x.indices, x.features


class SpUNet(nn.Module):
    """A residual U-Net of four levels, up to 256 channels wide, that labels each site with one of 20 classes."""

    features, voxel_size, thinning = 4, (0.1, 0.1, 0.1), 2
    encoder_widths, encoder_blocks, decoder_widths = (32, 32, 64, 128, 256), (2, 3, 4, 6), (96, 96, 128, 256, 256)

    def __init__(self, sparse: ModuleType) -> None:
        super().__init__()
        blocks, narrow, wide = Blocks(sparse), self.encoder_widths, self.decoder_widths
        self.stem = blocks.conv("SubM", self.features, narrow[0], "stem", 5)
        self.down, self.up, self.decode = (nn.ModuleList() for _ in range(3))
        for fine, count in enumerate(self.encoder_blocks):
            coarse, key = fine + 1, f"down{fine}"
            body = blocks.level(narrow[coarse], narrow[coarse], f"level{coarse}", count, True)
            self.down.append(
                nn.Sequential(blocks.conv("Sparse", narrow[fine], narrow[coarse], key, 2, stride=2), *body)
            )
            self.up.append(blocks.conv("SparseInverse", wide[coarse], wide[fine], key, 2))
            self.decode.append(
                nn.Sequential(*blocks.level(wide[fine] + narrow[fine], wide[fine], f"level{fine}", 2, True))
            )
        self.head = nn.Linear(wide[0], 20)

    def forward(self, x: Any) -> tuple[Tensor, Tensor]:
        x, skipped = self.stem(x), []
        for down in self.down:
            skipped.append(x.features)
            x = down(x)
        for number in reversed(range(len(self.down))):
            x = self.up[number](x)
            x = self.decode[number](x.replace_feature(torch.cat([x.features, skipped.pop()], dim=1)))
        return x.indices, self.head(x.features)


class PillarNet(nn.Module):
    """Four levels of two-dimensional sparse layers, and then three dense ones. Its input's sites are (batch, y, x)."""

    features, voxel_size, thinning = 32, (0.2, 0.2, 4.0), 4

    def __init__(self, sparse: ModuleType) -> None:
        super().__init__()
        blocks, self.levels, self.dense = Blocks(sparse, axes=2), nn.Sequential(), nn.Sequential()
        for number, width in enumerate((32, 64, 128, 256)):
            if number:
                self.levels.append(blocks.conv("Sparse", width // 2, width, f"down{number}", stride=2, padding=1))
            self.levels.extend(blocks.level(width, width, f"level{number}", 2, False))
        for stride in (2, 1, 1):
            self.dense.extend([nn.Conv2d(256, 256, 3, stride, 1, bias=False), nn.BatchNorm2d(256), nn.ReLU()])

    def forward(self, x: Any) -> tuple[Tensor, Tensor]:
        return _every_cell(self.dense(self.levels(x).dense()))


def _every_cell(dense: Tensor) -> tuple[Tensor, Tensor]:
    cells = dense.movedim(1, -1)
    return torch.ones(cells.shape[:-1], device=dense.device).nonzero(), cells.flatten(0, -2)
