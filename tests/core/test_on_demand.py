"""Namespaces whose ops are defined when they are first named."""

import numpy as np
import pytest

import phikernels as phi
from phikernels.registry.tables import registry


@pytest.fixture(autouse=True)
def named(scratch_registry):
    """Adds the namespace `np` of NumPy's functions, and gives the names that it has been asked for."""
    asked = []

    def define(name):
        asked.append(name)
        if name == "np.elsewhere":
            raise ImportError("No module named 'elsewhere'")
        if not hasattr(np, name.split(".")[1]):
            raise phi.UnknownOpError(f"NumPy has no {name}")

        @phi.define_op(name)
        def body(x: phi.Meta) -> phi.Meta:
            """Apply a ufunc."""
            return x

        function = getattr(np, name.split(".")[1])
        phi.register_kernel(name, backend="reference", dtypes="float64")(lambda ctx, x: function(x.data))

    phi.register_namespace("np", define)
    return asked


def test_an_op_is_defined_once_when_it_is_first_named(named):
    assert "np.sign" not in registry.ops
    assert [phi.ops.np.sign([-3.0]).numpy(), phi.dispatch("np.sign", [2.0]).numpy()] == [-1, 1]
    assert phi.dispatch("np.sign.again", [2.0]).numpy() == 1
    assert "np" not in dir(phi.ops)
    assert named == ["np.sign", "np.sign.again"]


def test_only_ops_with_another_backends_kernel_are_listed():
    phi.dispatch("np.sign", [1.0])
    phi.register_kernel("np.cos", backend="cpu", dtypes="float64")(lambda ctx, x: np.cos(x.data))
    assert [each.key[:2] for each in phi.kernels("np.*")] == [("np.cos", "cpu"), ("np.cos", "reference")]


def test_a_bad_kernel_is_refused_at_once():
    with pytest.raises(phi.UnknownOpError, match="NumPy has no"):
        phi.register_kernel("np.sing", backend="cpu", dtypes="float64")(lambda ctx, x: x)
    with pytest.raises(phi.InvalidArgumentError, match="y should be x\nApply a ufunc"):
        phi.register_kernel("np.sin", backend="cpu", dtypes="float64")(lambda ctx, y: y)


def test_a_kernel_waits_if_the_library_is_missing():
    phi.register_kernel("np.elsewhere", backend="cpu", dtypes="float64")(lambda ctx, x: x)
    assert phi.kernels("np.*") == []
    with pytest.raises(phi.UnknownOpError, match="cannot be defined here: No module named 'elsewhere'"):
        phi.dispatch("np.elsewhere", [1.0])


@pytest.mark.parametrize(("name", "define"), [("np", print), ("phi", print), ("a.b", print), (1, print), ("new", 1)])
def test_a_bad_namespace_is_refused(name, define):
    with pytest.raises(phi.InvalidArgumentError, match="register_namespace"):
        phi.register_namespace(name, define)
