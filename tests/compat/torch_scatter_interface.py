"""Run under `phikernels.compat`: the ways in which programs reach torch_scatter, and its rule for masked values."""

import importlib
import inspect

import pytest
import torch
import torch_scatter
from torch import inf, nan
from torch_scatter.composite.softmax import scatter_softmax
from torch_scatter.scatter import broadcast, scatter

from phikernels.torch import reductions

assert (torch_scatter.__version__, torch_scatter.scatter) == ("2.1.2", scatter)
assert torch_scatter.composite.scatter_softmax is scatter_softmax
assert torch_scatter.cuda_version == torch.ops.torch_scatter.cuda_version()
for name in reductions.__all__:
    function = getattr(torch_scatter, name)
    assert inspect.signature(function) == inspect.signature(getattr(reductions, name))
    is_composite = name.endswith(("softmax", "std", "logsumexp"))
    module = "composite" if is_composite else "scatter" if name.startswith("scatter") else f"segment_{name[-3:]}"
    assert getattr(importlib.import_module(f"torch_scatter.{module}"), name) is function

with pytest.raises(ImportError, match="phikernels stands in for torch_scatter"):
    from torch_scatter import scatter_div  # noqa: F401
with pytest.raises(ImportError, match="only that library's own tests"):
    import torch_scatter.testing

for each in (broadcast, torch.jit.script(torch_scatter.utils.broadcast)):
    assert each(torch.arange(2), torch.ones(1, 2, 3), -2).tolist() == [[[0, 0, 0], [1, 1, 1]]]
    assert each(torch.arange(4).view(2, 2).t(), torch.ones(2, 2, 1), 0).tolist() == [[[0], [2]], [[1], [3]]]

src = torch.tensor([nan, 2, -inf, -inf, 5, 5], requires_grad=True)
index, indptr = torch.tensor([0, 0, 1, 1, 2, 2]), torch.tensor([0, 2, 4, 6])
for sign, reduce in ((1, "max"), (-1, "min")):
    for general, name, by, rest in (
        ("scatter", f"scatter_{reduce}", index, (0, None, None)),
        ("segment_coo", f"segment_{reduce}_coo", index, (None, None)),
        ("segment_csr", f"segment_{reduce}_csr", indptr, (None,)),
    ):
        assert (sign * getattr(torch_scatter, general)(sign * src, by, *rest, reduce)).tolist() == [2, 0, 5]
        for function in (getattr(torch_scatter, name), getattr(torch.ops.torch_scatter, name)):
            out, positions = function(sign * src, by, *rest)
            assert ((sign * out).tolist(), positions.tolist()) == ([2, 0, 5], [1, 6, 4])
            assert torch.autograd.grad(sign * out.sum(), src)[0].tolist() == [0, 1, 0, 0, 1, 0]
print("the interface holds")
