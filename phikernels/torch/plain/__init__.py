"""Computes ops in plain torch ops, so that a graph can leave Python: as standard ONNX, or with ATen operators only.

`forms` holds the forms and calls them. The modules named after the families of ops have the built-in ones. They keep
to the torch ops that both ONNX exporters translate exactly, as `indexing` explains.
"""

from phikernels.torch.plain import arrays, conv, graph, segments, voxel  # noqa: F401
