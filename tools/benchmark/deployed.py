"""A backbone that was exported to ONNX on a part of a scan, in onnxruntime, against spconv's eager forward pass."""

import functools
import tempfile
import warnings
from pathlib import Path
from typing import Any

from tools.benchmark import backbones
from tools.benchmark.inputs import Inputs
from tools.benchmark.races import OURS, Entrant, Race, Run, Runs


def _session(model: Any, x: Any) -> Any:
    import onnxruntime
    import torch

    class Flat(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, features: torch.Tensor, indices: torch.Tensor) -> Any:
            return self.model(type(x)(features, indices, x.spatial_shape, x.batch_size))

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    example, names = (x.features[::4], x.indices[::4]), ["features", "indices"]
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        path, axes = Path(folder, "model.onnx"), {name: {0: "sites"} for name in names}
        # The default exporter takes about ten times as long over a whole backbone.
        torch.onnx.export(Flat().eval(), example, path, input_names=names, dynamic_axes=axes, dynamo=False)
        return onnxruntime.InferenceSession(path, options)


def _runs(inputs: Inputs, network: str, entrant: str) -> Runs:
    import torch

    model, forward = backbones.prepare(inputs, network, entrant)
    model.eval()
    if entrant != OURS:
        return {"step": Run(torch.no_grad()(lambda: forward(model)), backbones.by_site)}
    x = forward(lambda tensor: tensor)
    feed = {"features": x.features.numpy(), "indices": x.indices.numpy()}
    return {"step": Run(functools.partial(_session(model, x).run, None, feed), backbones.by_site)}


def race(title: str, inputs: Inputs, targets: dict[str, float], *, network: str) -> Race:
    needs = {OURS: "onnxruntime", "spconv": "spconv"}
    entrants = [Entrant(name, needs[name], functools.partial(_runs, inputs, network, name)) for name in needs]
    return Race(title, entrants, targets, agreement=backbones.AGREEMENT[:2])
