"""Compares both backends with Paddle itself, on the ops' samples. It runs where `paddlepaddle` is installed."""

import copy
import inspect
import pkgutil
import re
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest

import phikernels as phi
from phikernels.testing import Nondifferentiable

if "paddle" not in metadata.entry_points(group="phikernels").names:
    pytest.skip("phikernels-paddle is not installed", allow_module_level=True)
paddle = pytest.importorskip("paddle")

OPS = sorted({kernel.key.op.removeprefix("paddle.") for kernel in phi.kernels("paddle.*")})
FORWARD = [op for op in OPS if not op.endswith("_grad")]
TOLERANCES = {"float16": 2e-3, "bfloat16": 1.6e-2, "float32": 1e-4, "complex64": 1e-4, "float64": 1e-9}


@pytest.fixture(params=["numpy", "torch"])
def backend(request):
    with phi.options(backends=[request.param]):
        yield


def parameters_of(op):
    return inspect.signature(getattr(phi.ops.paddle, op)).parameters


def samples_of(op):
    samples = pkgutil.resolve_name(f"phikernels_paddle.samples:{op}")
    return [*samples(np.dtype("float32")), *samples(np.dtype("float64"))]


def flattened(value):
    return [each for member in value for each in flattened(member)] if isinstance(value, list | tuple) else [value]


def nested(change, value):
    if isinstance(value, list | tuple):
        return [nested(change, member) for member in value]
    return None if value is None else change(value)


def run_paddle(op, tensors, attrs):
    """Call Paddle's binding of the C++ function, which takes every argument by position."""
    attrs = {name: attrs.get(name, p.default) for name, p in parameters_of(op).items() if p.kind is p.KEYWORD_ONLY}
    if "dtype" in attrs:
        attrs["dtype"] = getattr(paddle, str(attrs["dtype"]))
    if "place" in attrs:
        attrs["place"] = paddle.CPUPlace()
    return flattened(getattr(paddle._C_ops, op)(*tensors, *attrs.values()))


def assert_same(ours, theirs):
    if ours is None:
        assert theirs is None or not theirs._is_initialized()
        return
    expected = theirs.numpy().view(ours.dtype) if theirs.dtype == paddle.bfloat16 else theirs.numpy()
    assert (ours.dtype, ours.shape) == (expected.dtype, expected.shape)
    tolerance = TOLERANCES.get(ours.dtype.name, 0)
    np.testing.assert_allclose(ours.numpy().astype(complex), expected.astype(complex), tolerance, tolerance)


def comparable_outputs(op, tensors, attrs):
    """Return the outputs that Paddle's CPU kernel computes as the op defines them. The README lists the others."""
    is_finite = all(np.isfinite(each).all() for each in flattened(tensors) if each is not None)
    if op == "check_finite_and_unscale_" and not is_finite:
        return slice(-1, None)
    # Its binding of layer_norm returns only `out`.
    return slice(1) if op == "layer_norm" or (op == "topk" and not is_finite) else slice(None)


@pytest.mark.parametrize("op", FORWARD)
def test_the_parameters_are_those_of_api_h(op):
    header = (Path(paddle.sysconfig.get_include()) / "paddle/phi/api/include/api.h").read_text()
    declared = re.search(rf"^PADDLE_API .*? {op}\((.*)\);$", header, re.MULTILINE)[1]
    declared = re.sub(r", paddle::optional<[^=]*> predefined_out.*", "", declared)
    assert list(parameters_of(op)) == [each.split(" = ")[0].split()[-1] for each in declared.split(", ")]


@pytest.mark.parametrize("op", [op for op in FORWARD if op != "uniform"])
def test_the_results_are_paddles(op, backend):
    for tensors, attrs in samples_of(op):
        if attrs.get("multi_precision"):
            # Paddle's CPU kernel ignores the flag, so its step is taken on the master copy alone.
            _, rate, grad, master = tensors
            steps = [paddle.to_tensor(each.astype(master.dtype)) for each in (master, rate, grad)]
            stepped = run_paddle(op, [*steps, None], {})[0]
            theirs = [stepped.astype(tensors[0].dtype.name), stepped]
        else:
            theirs = run_paddle(op, nested(paddle.to_tensor, tensors), attrs)
        ours = flattened(phi.dispatch(f"paddle.{op}", *copy.deepcopy(tensors), **attrs))
        part = comparable_outputs(op, tensors, attrs)
        for pair in zip(ours[part], theirs[part], strict=True):
            assert_same(*pair)


def test_uniform_has_paddles_distribution(backend):
    attrs = {"shape": [100, 100], "dtype": "float32", "min": -2, "max": 3.0, "seed": 7}
    ours, (theirs,) = phi.ops.paddle.uniform(**attrs), run_paddle("uniform", [], attrs)
    assert (ours.dtype, ours.shape) == (theirs.numpy().dtype, theirs.numpy().shape)
    np.testing.assert_allclose(np.sort(ours, axis=None), np.sort(theirs.numpy(), axis=None), atol=0.15)


@pytest.mark.parametrize("op", [op for op in FORWARD if f"{op}_grad" in OPS])
def test_the_gradients_are_paddles(op, backend):
    rng = np.random.default_rng(0)
    for sample in samples_of(op):
        if isinstance(sample, Nondifferentiable):
            continue
        tensors, attrs = sample
        outputs, pullback = phi.vjp(f"paddle.{op}", *tensors, **attrs)
        out = outputs[0] if isinstance(outputs, tuple) else outputs
        out_grad = nested(lambda each: np.asarray(rng.normal(size=each.shape), each.dtype), out)
        leaves = nested(lambda each: paddle.to_tensor(each, stop_gradient=False), tensors)
        upstream = flattened(nested(paddle.to_tensor, out_grad))
        paddle.autograd.backward(run_paddle(op, leaves, attrs)[: len(upstream)], upstream)
        for gradient, leaf in zip(flattened(pullback(out_grad)), flattened(leaves), strict=True):
            assert_same(gradient, None if leaf is None else leaf.grad)
