"""The ways out of Python. Each takes a model, an example and the axes that vary, and returns a function."""

import io
import math
import warnings

import pytest
import torch

import phikernels.torch as pt


class Calling(torch.nn.Module):
    """A module that computes `function(*modules, *inputs)`."""

    def __init__(self, function, *modules):
        super().__init__()
        self.function, self.parts = function, torch.nn.ModuleList(modules)
        self.eval()

    def forward(self, *inputs):
        return self.function(*self.parts, *inputs)


def scan(count, grid, channels=2):
    cells = torch.randperm(math.prod(grid))[:count]
    return torch.randn(count, channels), torch.stack(torch.unravel_index(cells, grid), 1).int()


def _shapes(axes):
    """`axes` has for each input the name of its first axis, or None if it is fixed."""
    # torch traces a size of 1 apart, and there is one sequence fewer than there are offsets.
    dims = {name: torch.export.Dim(name, min=3 if name == "offsets" else None) for name in axes if name}
    return (tuple({0: dims[name]} if name else None for name in axes),)


def exported(model, example, axes):
    file = io.BytesIO()
    torch.export.save(torch.export.export(model, example, dynamic_shapes=_shapes(axes)), file)
    file.seek(0)
    return torch.export.load(file)


def portable(model, example, axes):
    program = pt.portable(exported(model, example, axes))
    assert {getattr(node.target, "namespace", "aten") for node in program.graph.nodes} == {"aten"}
    return program.module()


def _in_onnxruntime(proto):
    import onnxruntime

    assert {node.domain for node in proto.graph.node} == {""}
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options)

    def run(*inputs):
        feed = {each.name: inputs[int(each.name[1:])].numpy() for each in session.get_inputs()}
        return [torch.from_numpy(each) for each in session.run(None, feed)]

    run.operators = [node.op_type for node in proto.graph.node]
    return run


def _names(example):
    for package in ("onnxruntime", "onnxscript"):
        pytest.importorskip(package)
    return [f"x{at}" for at in range(len(example))]


def onnx(model, example, axes):
    program = torch.onnx.export(
        model, example, dynamic_shapes=_shapes(axes), input_names=_names(example), verbose=False
    )
    return _in_onnxruntime(program.model_proto)


def onnx_by_torchscript(model, example, axes):
    names, file = _names(example), io.BytesIO()
    varying = {name: {0: axis} for name, axis in zip(names, axes, strict=True) if axis}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, example, file, dynamo=False, input_names=names, dynamic_axes=varying)
    return _in_onnxruntime(pytest.importorskip("onnx").load_from_string(file.getvalue()))


ROUTES = [onnx, onnx_by_torchscript, portable]


def assert_agree(run, model, inputs):
    with torch.no_grad():
        torch.testing.assert_close(list(run(*inputs)), list(model(*inputs)), rtol=1e-4, atol=1e-5, equal_nan=True)


def assert_refused(run, inputs, message):
    """ONNX has no messages, so there the error is that of a Gather."""
    with pytest.raises(Exception, match=f"{message}|Gather.*out of"):
        run(*inputs)
