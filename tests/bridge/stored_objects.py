"""What the stored samples hold."""

import torch

import phikernels.torch as pt
import phikernels.torch.nn as spconv


def objects():
    """What `model-0.1.pt` holds: a whole model, its input and output, and the bridge's other objects."""
    torch.manual_seed(0)
    model = spconv.SparseSequential(
        spconv.SubMConv3d(2, 3, 3, indice_key="fine", algo=spconv.ConvAlgo.Native),
        torch.nn.ReLU(),
        spconv.SubMConv3d(3, 4, 1),
        spconv.SparseConv3d(4, 2, 2, stride=2, indice_key="down", record_voxel_count=True),
        spconv.SparseMaxPool3d(2, indice_key="pool"),
        spconv.SparseInverseConv3d(2, 2, 2, indice_key="pool"),
        spconv.SparseInverseConv3d(2, 1, 2, indice_key="down", bias=False),
    )
    indices = torch.tensor([[0, 1, 1, 1], [0, 1, 1, 2], [0, 5, 6, 7]], dtype=torch.int32)
    x = spconv.SparseConvTensor(torch.randn(3, 2), indices, [8, 8, 8], 1)
    with torch.no_grad():
        middle, out = spconv.SparseSequential(*list(model.children())[:5])(x), model(x)
    return {
        "model": model,
        "input": x,
        "middle": middle,
        "output": out,
        "algo": spconv.ConvAlgo.Native,
        "frozen": pt.freeze(torch.tensor([2, 0])),
        "sparse": pt.Sparse(indices.T, x.features, (1, 8, 8, 8, 2)),
        "ragged": pt.Ragged(x.features, torch.tensor([0, 1, 3])),
        "functions": [pt.scatter, pt.segment_csr, pt.freeze, pt.clear_cache, pt.graph_send_recv],
    }


class Residual(spconv.SparseModule):
    """A program's own block. The samples name it."""

    def __init__(self, layers):
        super().__init__()
        self.conv, self.norm = layers.SubMConv3d(3, 3, 3, indice_key="fine"), torch.nn.BatchNorm1d(3)

    def forward(self, x):
        out = self.conv(x)
        return out.replace_feature((self.norm(out.features) + x.features).relu())


def models_and_tensors(layers):
    """What `models-0.2.pt` holds for `phikernels.torch.nn`, and `compat-0.2.pt` for the stand-in's `spconv.pytorch`."""
    torch.manual_seed(0)
    head = layers.SparseSequential(
        layers.SubMConv3d(2, 3, 3, indice_key="fine"),
        layers.SparseBatchNorm(3),
        layers.SparseReLU(),
        Residual(layers),
        layers.ConcatTable().add(layers.SparseIdentity()).add(layers.SubMConv3d(3, 3, 1)),
        layers.AddTable(),
        layers.ConcatTable().add(layers.SparseIdentity()).add(layers.SparseReLU()),
        layers.JoinTable(),
        layers.SparseConv3d(6, 2, 2, stride=2, groups=2, indice_key="down", record_voxel_count=True),
        torch.nn.BatchNorm1d(2),
        layers.SparseConvTranspose3d(2, 2, 2, 2, indice_key="up"),
        layers.SparseAvgPool3d(2, indice_key="mean"),
        layers.SparseMaxPool3d(2, indice_key="pool"),
    )
    keys = "pool", "mean", "up", "down"
    tail = layers.SparseSequential(*[layers.SparseInverseConv3d(2, 2, 2, key) for key in keys])
    model = layers.SparseSequential(head, tail)
    indices = torch.tensor([[0, 1, 1, 1], [0, 1, 1, 2], [0, 5, 6, 7], [1, 2, 0, 3]], dtype=torch.int32)
    x = layers.SparseConvTensor(torch.randn(4, 2), indices, [8, 8, 8], 2)
    model(x)
    folded, called = spconv.fold(model.eval()), spconv.fold(model)
    ends = [layers.SparseGlobalAvgPool(), layers.SparseGlobalMaxPool(), layers.ToDense()]
    with torch.no_grad():
        middle, read, out = head(x), head(x), called(x)
    # Reading these leaves arrays on the tensor and on its entries.
    _ = read.indices, [getattr(entry, "indice_pairs", None) for entry in read.indice_dict.values()]
    return {
        "models": [model, folded, called],
        "input": x,
        "middles": [middle, read],
        "output": out,
        "ends": [(end, end(out)) for end in ends],
        "names": {name: value for name in layers.__all__ if callable(value := getattr(layers, name))},
    }
