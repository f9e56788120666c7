"""What `model-0.1.pt` holds: a whole model, its input and output, and the bridge's other objects."""

import torch

import phikernels.torch as pt
import phikernels.torch.nn as spconv


def objects():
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
